//! One watch request, read to its end.

use std::{marker::PhantomData, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use super::{
    Api, ApiError,
    list::report_unreadable,
    wire::{Format, Kind, WatchEvent, WatchReader},
};
use crate::model::{Update, Version};

/// How long past its own timeout a watch may stay silent before it counts as dead.
const SILENCE_MARGIN: Duration = Duration::from_secs(3);
/// A watch that has sent no error this long after its headers works. An expired version is refused inside a 200.
const REFUSAL_WINDOW: Duration = Duration::from_millis(200);
/// The API server times a watch by its own clock.
const CLOCK_SLACK: Duration = Duration::from_millis(50);

pub(super) struct Watch<'a, K> {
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

impl<K: Kind> Watch<'_, K> {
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
        let mut body = response.into_body();

        let first = tokio::time::timeout(REFUSAL_WINDOW, self.api.next_chunk(&mut body, SILENCE_MARGIN)).await;
        let mut chunk = first.unwrap_or(Ok(Some(Bytes::new())))?;
        while let Some(bytes) = chunk {
            self.read_chunk(&mut reader, &bytes, position, sink)?;
            if self.until.is_some_and(|until| position.is_at_least(until)) {
                return Ok(WatchEnd::ReachedUntil);
            }
            // However slowly a backlog comes, a watch that still sends is not dead.
            let silence = dead_at.saturating_duration_since(Instant::now()).max(SILENCE_MARGIN);
            chunk = self.api.next_chunk(&mut body, silence).await?;
        }
        let has_timed_out = began.elapsed() + CLOCK_SLACK >= timeout;
        Ok(if has_timed_out { WatchEnd::TimedOut } else { WatchEnd::ClosedEarly })
    }

    /// Passes on the chunk's events as one batch, up to the first error.
    fn read_chunk(
        &self,
        reader: &mut WatchReader,
        bytes: &[u8],
        position: &mut Version,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<(), ApiError> {
        let mut updates = Vec::new();
        let mut accepted = Ok(());
        let framed = reader.push(bytes, |event| {
            if accepted.is_ok() {
                accepted = self.accept(event, position, &mut updates);
            }
        });
        let result = accepted.and(framed.map_err(ApiError::from));
        if result.is_ok() || !updates.is_empty() {
            updates.push(Update::Reached(position.clone()));
            sink(updates);
        }
        result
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
