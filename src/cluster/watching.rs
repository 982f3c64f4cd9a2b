//! One watch request, read to its end.

use std::{
    marker::PhantomData,
    pin::{Pin, pin},
    time::Duration,
};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream::Peekable};
use http_body_util::{BodyDataStream, BodyExt};
use kube::client::Body;
use tokio::time::Instant;

use super::{
    Api, ApiError,
    listing::report_unreadable,
    wire::{Format, WatchEvent, WatchReader, WireObject},
};
use crate::model::{Update, Version};

/// How long past its own timeout a watch may stay silent before it counts as dead.
const SILENCE_MARGIN: Duration = Duration::from_secs(3);
/// A watch that has sent no error this long after its headers works. An expired version is refused inside a 200.
const REFUSAL_WINDOW: Duration = Duration::from_millis(200);
/// How early a watch may end and still count as timed out, since the API server times it by its own clock.
const CLOCK_SLACK: Duration = Duration::from_millis(50);
/// A chunk is about one event.
const MAX_BATCH_CHUNKS: usize = 256;

type Chunks<'a> = Pin<&'a mut Peekable<BodyDataStream<Body>>>;

pub(super) struct WatchRequest<'a, K> {
    pub api: &'a Api,
    pub namespace: Option<&'a str>,
    /// When the API server is to end the watch. It counts in whole seconds.
    pub timeout: Duration,
    /// How long the API server may take to answer.
    pub patience: Duration,
    /// The version at which to stop. Changes after it are not passed on.
    pub until: Option<&'a Version>,
    pub kind: PhantomData<K>,
}

/// How a watch ended that did not fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WatchEnd {
    ReachedUntil,
    TimedOut,
    /// By the API server, as when it shuts down or its client is slow, or by a proxy.
    ClosedEarly,
}

impl<K: WireObject> WatchRequest<'_, K> {
    /// Passes the changes after `position` to `sink`, and advances `position`.
    pub async fn run(
        &self,
        position: &mut Version,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<WatchEnd, ApiError> {
        let timeout = Duration::from_secs(self.timeout.as_secs().max(1));
        let seconds = timeout.as_secs().to_string();
        let from = position.0.clone();
        let mut query = vec![
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds),
            ("resourceVersion", &from),
        ];
        query.extend(K::FILTER);

        let began = Instant::now();
        let response = self.api.open::<K>(self.namespace, query, self.patience + SILENCE_MARGIN).await?;
        let dead_at = Instant::now() + timeout + SILENCE_MARGIN;
        let mut reader = WatchReader::new(Format::of_reply(response.headers()));
        let mut chunks = pin!(response.into_body().into_data_stream().peekable());

        let first = tokio::time::timeout(REFUSAL_WINDOW, self.next_chunk(chunks.as_mut(), SILENCE_MARGIN)).await;
        let mut chunk = first.unwrap_or(Ok(Some(Bytes::new())))?;
        while let Some(bytes) = chunk {
            self.read_batch(&mut reader, &bytes, chunks.as_mut(), position, sink).await?;
            if self.until.is_some_and(|until| position.is_at_least(until)) {
                return Ok(WatchEnd::ReachedUntil);
            }
            // However slowly a backlog comes, a watch that still sends is not dead.
            let silence = dead_at.saturating_duration_since(Instant::now()).max(SILENCE_MARGIN);
            chunk = self.next_chunk(chunks.as_mut(), silence).await?;
        }
        let has_timed_out = began.elapsed() + CLOCK_SLACK >= timeout;
        Ok(if has_timed_out { WatchEnd::TimedOut } else { WatchEnd::ClosedEarly })
    }

    async fn next_chunk(&self, mut chunks: Chunks<'_>, timeout: Duration) -> Result<Option<Bytes>, ApiError> {
        self.api.within(timeout, chunks.try_next()).await
    }

    /// Passes on the events of `first`, and of the chunks that have arrived with it, up to the first error.
    /// A burst so shares each step of the engine, and each write to a subscriber.
    async fn read_batch(
        &self,
        reader: &mut WatchReader,
        first: &[u8],
        mut chunks: Chunks<'_>,
        position: &mut Version,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<(), ApiError> {
        let (mut reached, mut updates) = (position.clone(), Vec::new());
        let mut result = self.read_chunk(reader, first, &mut reached, &mut updates);
        let mut count = 1;
        while result.is_ok()
            && count < MAX_BATCH_CHUNKS
            && let Some(bytes) = arrived_chunk(chunks.as_mut()).await
        {
            result = self.read_chunk(reader, &bytes, &mut reached, &mut updates);
            count += 1;
        }
        // The position moves only now, so that dropping this future loses no event.
        *position = reached;
        if result.is_ok() || !updates.is_empty() {
            updates.push(Update::Reached(position.clone()));
            sink(updates);
        }
        result
    }

    /// Appends the chunk's events, up to the first error.
    fn read_chunk(
        &self,
        reader: &mut WatchReader,
        bytes: &[u8],
        position: &mut Version,
        updates: &mut Vec<Update<K>>,
    ) -> Result<(), ApiError> {
        let mut accepted = Ok(());
        let framed = reader.push(bytes, |event| {
            if accepted.is_ok() {
                accepted = self.accept(event, position, updates);
            }
        });
        accepted.and(framed.map_err(ApiError::from))
    }

    fn accept(
        &self,
        event: WatchEvent<'_>,
        position: &mut Version,
        updates: &mut Vec<Update<K>>,
    ) -> Result<(), ApiError> {
        let (update, version) = self.decode(event)?;
        if let Some(until) = self.until
            && version.is_after(until)
        {
            *position = until.clone();
            return Ok(());
        }
        updates.extend(update);
        if !version.0.is_empty() {
            *position = version;
        }
        Ok(())
    }

    /// The event's update, if it has one, and its version, which is empty where it is not legible.
    fn decode(&self, event: WatchEvent<'_>) -> Result<(Option<Update<K>>, Version), ApiError> {
        let is_deletion = matches!(event, WatchEvent::Deleted(_));
        let encoded = match event {
            WatchEvent::Error(status) => return Err(status.refusal()?.into()),
            WatchEvent::Bookmark(object) => return Ok((None, object.identity().unwrap_or_default().1)),
            WatchEvent::Applied(encoded) | WatchEvent::Deleted(encoded) => encoded,
        };
        match self.api.decoder().decode::<K>(&encoded) {
            Ok(object) if !is_deletion && !object.is_wanted() => Ok((None, object.meta().version.clone())),
            Ok(object) => {
                let version = object.meta().version.clone();
                let update = if is_deletion { Update::Deleted(object) } else { Update::Applied(object) };
                Ok((Some(update), version))
            }
            Err(error) => {
                let uid = report_unreadable::<K>(&encoded, &error);
                let update = if is_deletion { uid.map(Update::Vanished) } else { None };
                Ok((update, encoded.identity().unwrap_or_default().1))
            }
        }
    }
}

/// The next chunk, if the connection's task has it after one turn. An error or the end stays in the stream.
async fn arrived_chunk(chunks: Chunks<'_>) -> Option<Bytes> {
    tokio::select! {
        biased;
        chunk = chunks.next_if(Result::is_ok) => chunk?.ok(),
        () = tokio::task::yield_now() => None,
    }
}
