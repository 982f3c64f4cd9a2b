//! List, then watch, for ever: one kind in one namespace or in all.

use std::{marker::PhantomData, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::Instant;

use super::{
    Api, ApiError, Freshness, Listing,
    list::report_unreadable,
    wire::{Format, Kind, WatchEvent, WatchReader},
};
use crate::model::{Uid, Version};

/// How long past its own timeout a watch may stay silent before it counts as dead.
const SILENCE_MARGIN: Duration = Duration::from_secs(3);
/// A replay has reached the present once a watch this long brings nothing more.
const REPLAY_WINDOW: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Update<K> {
    /// Everything that exists. Whatever it lacks was deleted unseen.
    Listed(Listing<K>),
    Applied(K),
    /// The object's last version.
    Deleted(K),
    /// Deleted, with a last version that could not be decoded.
    Vanished(Uid),
    /// Every change up to this version has been passed on, and the connection works.
    Reached(Version),
    /// The connection is lost. Another attempt follows.
    Failed(ApiError),
}

pub struct Informer<K> {
    api: Api,
    namespace: Option<String>,
    watch_timeout: Duration,
    kind: PhantomData<K>,
}

impl<K: Kind> Informer<K> {
    /// A watch is renewed after `watch_timeout`, which so bounds how long a silent one goes unnoticed.
    pub fn new(api: Api, namespace: Option<String>, watch_timeout: Duration) -> Self {
        Self { api, namespace, watch_timeout, kind: PhantomData }
    }

    /// Passes updates to `sink`, in batches. What happened after `resume_from` is replayed
    /// before the first list, as far as the API server remembers.
    pub async fn run(self, mut resume_from: Option<Version>, mut sink: impl FnMut(Vec<Update<K>>)) {
        let delays = ExponentialBuilder::new()
            .with_min_delay(Duration::from_millis(100))
            .with_max_delay(Duration::from_secs(2))
            .without_max_times()
            .with_jitter();
        let mut backoff = delays.build();
        // Only a cold start has nothing that a stale list could turn back or declare lost.
        let mut freshness = if resume_from.is_some() { Freshness::Current } else { Freshness::Cached };
        let mut position = None;
        loop {
            let (began, is_listing) = (Instant::now(), position.is_none());
            let outcome = match &mut position {
                Some(position) => self.watch(position, None, &mut sink).await,
                None => self.sync(freshness, &mut resume_from, &mut sink).await.map(|version| {
                    position = Some(version);
                    freshness = Freshness::Current;
                }),
            };
            let lasted = began.elapsed() >= Duration::from_secs(1);
            match outcome {
                Ok(()) if lasted => backoff = delays.build(),
                Ok(()) if is_listing => {}
                // Something in between closed the watch at once.
                Ok(()) => tokio::time::sleep(backoff.next().unwrap_or_default()).await,
                Err(error) => {
                    if needs_relist(&error) {
                        position = None;
                    }
                    let forbidden = error.code() == Some(403);
                    sink(vec![Update::Failed(error)]);
                    let delay = backoff.next().unwrap_or_default();
                    tokio::time::sleep(if forbidden { delay * 5 } else { delay }).await;
                }
            }
        }
    }

    async fn sync(
        &self,
        freshness: Freshness,
        resume_from: &mut Option<Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<Version, ApiError> {
        let listing = self.api.list::<K>(self.namespace.as_deref(), K::FILTER, freshness, |_| true).await?;
        if let Some(position) = resume_from.as_mut().filter(|version| !version.0.is_empty()) {
            match self.replay(position, &listing, sink).await {
                Err(error) if needs_relist(&error) => {
                    tracing::warn!(
                        kind = K::PLURAL,
                        error = error.to_string(),
                        "cannot catch up; tasks whose pods were deleted meanwhile are LOST"
                    );
                }
                other => other?,
            }
        }
        *resume_from = None;
        let version = listing.version.clone();
        sink(vec![Update::Listed(listing), Update::Reached(version.clone())]);
        Ok(version)
    }

    /// A list's version counts every kind's changes, so a replay may never see it and ends by silence.
    async fn replay(
        &self,
        position: &mut Version,
        listing: &Listing<K>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<(), ApiError> {
        while !position.is_at_least(&listing.version) {
            let (before, began) = (position.clone(), Instant::now());
            self.watch(position, Some(&listing.version), sink).await?;
            if *position != before {
                continue;
            }
            // A watch that was closed early is no silence. Nor is one that lags behind an object of the list.
            let is_ahead = |version: &Version| version != position && version.is_at_least(position);
            if began.elapsed() >= REPLAY_WINDOW && !listing.objects.iter().any(|it| is_ahead(&it.meta().version)) {
                break;
            }
            tokio::time::sleep_until(began + REPLAY_WINDOW).await;
        }
        Ok(())
    }

    /// One watch request, from `position`, which it advances. A replay stops at `until`.
    async fn watch(
        &self,
        position: &mut Version,
        until: Option<&Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<(), ApiError> {
        let timeout = if until.is_some() { REPLAY_WINDOW } else { self.watch_timeout };
        let (seconds, from) = (timeout.as_secs().max(1).to_string(), position.0.clone());
        let query = [
            ("watch", "true"),
            ("allowWatchBookmarks", "true"),
            ("timeoutSeconds", &seconds),
            ("resourceVersion", &from),
        ];
        let query = query.into_iter().chain(K::FILTER).collect();
        let response =
            self.api.open::<K>(self.namespace.as_deref(), query, self.watch_timeout + SILENCE_MARGIN).await?;
        let closes_at = Instant::now() + timeout;
        let mut reader = WatchReader::new(Format::of_reply(response.headers()));
        let mut body = response.into_body();

        // An expired version is refused inside a 200, so the headers alone don't show a working watch.
        let mut chunk = match tokio::time::timeout(
            Duration::from_millis(200),
            self.api.next_chunk(&mut body, SILENCE_MARGIN),
        )
        .await
        {
            Ok(first) => first?,
            Err(_quiet) => Some(Default::default()),
        };
        while let Some(bytes) = chunk {
            let (mut updates, mut failure) = (Vec::new(), None);
            let read = reader.push(&bytes, |event| {
                if failure.is_none() {
                    failure = self.accept(event, position, until, &mut updates).err();
                }
            });
            let failure = failure.or(read.err().map(Into::into));
            let progressed = !updates.is_empty() || failure.is_none();
            if progressed {
                updates.push(Update::Reached(position.clone()));
                sink(updates);
            }
            match failure {
                Some(error) => return Err(error),
                None if until.is_some_and(|until| position.is_at_least(until)) => break,
                None => {}
            }
            let silence = closes_at.saturating_duration_since(Instant::now()) + SILENCE_MARGIN;
            chunk = self.api.next_chunk(&mut body, silence).await?;
        }
        Ok(())
    }

    fn accept(
        &self,
        event: WatchEvent<'_>,
        position: &mut Version,
        until: Option<&Version>,
        updates: &mut Vec<Update<K>>,
    ) -> Result<(), ApiError> {
        let deleted = matches!(event, WatchEvent::Deleted(_));
        let (update, version) = match event {
            WatchEvent::Error(status) => return Err(status.refusal()?.into()),
            WatchEvent::Bookmark(object) => (None, object.identity().map(|(_, version)| version)),
            WatchEvent::Applied(encoded) | WatchEvent::Deleted(encoded) => {
                match self.api.decoder().decode::<K>(&encoded) {
                    Ok(object) => {
                        let version = object.meta().version.clone();
                        (Some(if deleted { Update::Deleted(object) } else { Update::Applied(object) }), Some(version))
                    }
                    Err(error) => {
                        let uid = report_unreadable::<K>(&encoded, &error);
                        (uid.filter(|_| deleted).map(Update::Vanished), encoded.identity().map(|(_, version)| version))
                    }
                }
            }
        };
        match (version.filter(|version| !version.0.is_empty()), until) {
            // What came after the list is left to the watch that follows it.
            (Some(version), Some(until)) if !until.is_at_least(&version) => *position = until.clone(),
            (version, _) => {
                updates.extend(update);
                *position = version.unwrap_or_else(|| position.clone());
            }
        }
        Ok(())
    }
}

/// The watch can't go on from its position: it has expired, lies in the future, or is followed by garbage.
fn needs_relist(error: &ApiError) -> bool {
    match error {
        ApiError::Refused(refusal) => {
            refusal.code == 410 || refusal.causes.iter().any(|(reason, _)| reason == "ResourceVersionTooLarge")
        }
        ApiError::Malformed(_) => true,
        ApiError::Unreachable { .. } | ApiError::RateLimited { .. } => false,
    }
}
