//! List, then watch, for ever: one kind in one namespace or in all.
//!
//! ```text
//! Listing ──▶ Watching ──(a break)──▶ CatchingUp ──▶ Watching
//!    ▲            │                       │
//!    └────────────┴───────────────────────┘
//!     (the version is gone or in the future, or the break was long)
//! ```

use std::{marker::PhantomData, time::Duration};

use backon::{BackoffBuilder, ExponentialBuilder};
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Api, ApiError, Freshness,
    watching::{WatchEnd, WatchRequest},
    wire::WireObject,
};
use crate::model::{Listing, Update, Version};

/// A backlog has been read once a watch this long runs to its end and brings nothing.
const QUIET_PERIOD: Duration = Duration::from_secs(1);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(100))
    .with_max_delay(Duration::from_secs(2))
    .without_max_times()
    .with_jitter();
/// A missing permission is slow to mend, so it is retried this many times less often.
const FORBIDDEN_BACKOFF_FACTOR: u32 = 5;
/// The longest `Retry-After` that is honoured.
const MAX_RETRY_AFTER: Duration = Duration::from_secs(60);
/// A break of this many watch timeouts may have hidden a restore of etcd, after which the versions passed podherd's
/// position again. Only a list shows that.
const LONG_BREAK_TIMEOUTS: u32 = 3;
/// How many objects are passed on together, of a kind that is listed in pieces.
const PIECE: usize = 500;

pub struct Informer<K> {
    api: Api,
    namespace: Option<String>,
    watch_timeout: Duration,
    kind: PhantomData<K>,
}

enum InformerState {
    /// Needs a list. The changes after `replay_from` are passed on before it, as far as the API server has them.
    Listing { freshness: Freshness, replay_from: Option<Version> },
    /// Reads the changes that piled up during a break.
    CatchingUp { position: Version, broke_at: Instant },
    /// Reads changes as they happen. `has_stalled` if the last watch left the position where it was.
    Watching { position: Version, has_stalled: bool },
}

impl InformerState {
    /// Lists consistently. A list from the API server's cache can be stale, and would turn known tasks back or
    /// declare them lost, so only a cold start uses one.
    const COLD_START: Self = Self::Listing { freshness: Freshness::Cached, replay_from: None };

    fn relist(replay_from: Option<Version>) -> Self {
        Self::Listing { freshness: Freshness::Current, replay_from }
    }

    fn watch_from(position: &Version) -> Self {
        Self::Watching { position: position.clone(), has_stalled: false }
    }

    fn after_failure(self, error: &ApiError) -> Self {
        match self {
            Self::Listing { .. } => self,
            _ if needs_relist(error) => Self::relist(oldest_available(error)),
            Self::CatchingUp { .. } => self,
            Self::Watching { position, .. } => Self::CatchingUp { position, broke_at: Instant::now() },
        }
    }
}

impl<K: WireObject> Informer<K> {
    /// A watch is renewed after `watch_timeout`, which so bounds how long a silent one goes unnoticed.
    pub fn new(api: Api, namespace: Option<String>, watch_timeout: Duration) -> Self {
        Self { api, namespace, watch_timeout, kind: PhantomData }
    }

    /// Passes updates to `sink`, in batches. What happened after `resume_from` is replayed
    /// before the first list, as far as the API server remembers.
    pub async fn run(self, resume_from: Option<Version>, mut sink: impl FnMut(Vec<Update<K>>)) {
        let mut state = match resume_from {
            Some(version) if version.0.is_empty() => InformerState::relist(None),
            Some(version) => InformerState::relist(Some(version)),
            None => InformerState::COLD_START,
        };
        let mut delays = BACKOFF.build();
        loop {
            let began = Instant::now();
            let was_watching = matches!(state, InformerState::Watching { .. });
            let outcome = self.step(&mut state, &mut sink).await;
            if was_watching && began.elapsed() >= QUIET_PERIOD {
                delays = BACKOFF.build();
            }
            match outcome {
                Ok(next @ InformerState::Watching { .. }) => state = next,
                Ok(next) => {
                    state = next;
                    sleep(delays.next().unwrap_or_default()).await;
                }
                Err(error) => {
                    let delay = retry_delay(&error, delays.next().unwrap_or_default());
                    let has_missed = needs_relist(&error) && !matches!(state, InformerState::Listing { .. });
                    state = state.after_failure(&error);
                    sink(Vec::from_iter(
                        [Update::Failed(error)].into_iter().chain(has_missed.then_some(Update::Missed)),
                    ));
                    sleep(delay).await;
                }
            }
        }
    }

    /// The version that a watch at `position` has to reach before it has shown all that has happened by now.
    /// Where nothing has happened, finding that out can take a second.
    pub async fn latest_change_after(&self, mut position: Version) -> Result<Version, ApiError> {
        self.api.admit().await?;
        let present = self.api.current_version::<K>(self.namespace.as_deref()).await?;
        while present.is_after(&position) {
            let began = Instant::now();
            self.read_backlog(&mut position, &present, None, &mut |_| {}).await?;
            // A watch that ends late was stalled, so its silence shows nothing.
            if began.elapsed() < QUIET_PERIOD * 3 / 2 {
                break;
            }
        }
        Ok(position)
    }

    /// Does what `state` calls for, and returns the next. Progress is kept in `state`, so that a failure loses none.
    async fn step(
        &self,
        state: &mut InformerState,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<InformerState, ApiError> {
        match state {
            InformerState::Listing { freshness, replay_from } => self.list(*freshness, replay_from, sink).await,
            InformerState::CatchingUp { position, broke_at } => self.catch_up(position, *broke_at, sink).await,
            InformerState::Watching { position, has_stalled } => self.follow(position, *has_stalled, sink).await,
        }
    }

    /// Runs one watch. After a restore of etcd, `position` can be ahead of the API server, which accepts such a watch
    /// and sends nothing. So if the last watch brought nothing, the two versions are compared while this one runs.
    async fn follow(
        &self,
        position: &mut Version,
        has_stalled: bool,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<InformerState, ApiError> {
        let (before, watch) = (position.clone(), self.watch(self.watch_timeout, None));
        let is_in_future = async {
            // Where this request fails, the watch says whether the API server is out of reach.
            let present = self.api.current_version::<K>(self.namespace.as_deref()).await;
            present.is_ok_and(|present| has_gone_backward::<K>(&before, &present))
        };
        let end = tokio::select! {
            biased;
            end = watch.run(position, sink) => Some(end?),
            true = is_in_future, if has_stalled => None,
        };
        let position = position.clone();
        let next = match end {
            Some(WatchEnd::TimedOut | WatchEnd::ReachedUntil) => {
                return Ok(InformerState::Watching { has_stalled: position == before, position });
            }
            Some(WatchEnd::ClosedEarly) => InformerState::CatchingUp { position, broke_at: Instant::now() },
            None => InformerState::relist(None),
        };
        sink(vec![Update::Interrupted]);
        Ok(next)
    }

    async fn list(
        &self,
        freshness: Freshness,
        replay_from: &mut Option<Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<InformerState, ApiError> {
        let listing = if K::IS_LISTED_IN_PIECES {
            self.replay_then_list(freshness, replay_from, sink).await?
        } else {
            self.list_then_replay(freshness, replay_from, sink).await?
        };
        let position = listing.version.clone();
        sink(vec![Update::Listed(listing), Update::Reached(position.clone())]);
        Ok(InformerState::watch_from(&position))
    }

    /// Passes on the listed objects as they arrive. The replay comes first, so that it turns none of them back.
    async fn replay_then_list(
        &self,
        freshness: Freshness,
        replay_from: &mut Option<Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<Listing<K>, ApiError> {
        let namespace = self.namespace.as_deref();
        if let Some(position) = replay_from
            && let present = self.api.current_version::<K>(namespace).await?
            && !has_gone_backward::<K>(position, &present)
        {
            self.replay(position, &present, None, sink).await?;
        } else {
            sink(vec![Update::Missed]);
        }

        let mut passed_on = Vec::new();
        let mut piece = Vec::new();
        let pass_on = |object: K| {
            if object.is_wanted() {
                passed_on.push(object.meta().uid.clone());
                piece.push(Update::Applied(object));
            }
            if piece.len() == PIECE {
                sink(std::mem::take(&mut piece));
            }
        };
        let listing = self.api.list_each(namespace, K::FILTER, freshness, pass_on).await?;
        sink(piece);
        Ok(Listing { passed_on, ..listing })
    }

    async fn list_then_replay(
        &self,
        freshness: Freshness,
        replay_from: &mut Option<Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<Listing<K>, ApiError> {
        let listing = self.api.list::<K>(self.namespace.as_deref(), K::FILTER, freshness, K::is_wanted).await?;
        if let Some(position) = replay_from
            && !has_gone_backward::<K>(position, &listing.version)
        {
            let versions = listing.objects.iter().map(|object| &object.meta().version);
            let newest_object = versions.reduce(|a, b| if b.is_after(a) { b } else { a });
            self.replay(position, &listing.version, newest_object, sink).await?;
        } else {
            sink(vec![Update::Missed]);
        }
        Ok(listing)
    }

    /// Passes on as much of what happened between `position` and a list as the API server still has.
    async fn replay(
        &self,
        position: &mut Version,
        list_version: &Version,
        newest_object: Option<&Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<(), ApiError> {
        while list_version.is_after(position) {
            let error = match self.read_backlog(position, list_version, newest_object, sink).await {
                Err(error) if needs_relist(&error) => error,
                outcome => return outcome,
            };
            sink(vec![Update::Missed]);
            let Some(oldest) = oldest_available(&error).filter(|oldest| oldest.is_after(position)) else {
                let error = error.to_string();
                tracing::warn!(kind = K::PLURAL, error, "cannot catch up; what was deleted meanwhile ended unseen");
                break;
            };
            tracing::warn!(
                kind = K::PLURAL,
                from = &*position.0,
                to = &*oldest.0,
                "cannot catch up on these versions; going on from the oldest that the API server has"
            );
            *position = oldest;
        }
        Ok(())
    }

    async fn catch_up(
        &self,
        position: &mut Version,
        broke_at: Instant,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<InformerState, ApiError> {
        let present = self.api.current_version::<K>(self.namespace.as_deref()).await?;
        if has_gone_backward::<K>(position, &present) {
            return Ok(InformerState::relist(None));
        }
        let was_long = broke_at.elapsed() >= self.watch_timeout.saturating_mul(LONG_BREAK_TIMEOUTS);
        self.read_backlog(position, &present, None, sink).await?;
        if was_long {
            return Ok(InformerState::relist(Some(position.clone())));
        }
        sink(vec![Update::CaughtUp]);
        Ok(InformerState::watch_from(position))
    }

    /// Passes on the changes up to `until`. All kinds share one sequence of versions, so this kind may have no change
    /// that late. A watch that brings nothing then ends the backlog, but only once `known_change` has arrived.
    async fn read_backlog(
        &self,
        position: &mut Version,
        until: &Version,
        known_change: Option<&Version>,
        sink: &mut impl FnMut(Vec<Update<K>>),
    ) -> Result<(), ApiError> {
        loop {
            let began = Instant::now();
            let before = position.clone();
            let end = self.watch(QUIET_PERIOD, Some(until)).run(position, sink).await?;
            if end == WatchEnd::ReachedUntil {
                return Ok(());
            }
            if *position != before {
                continue;
            }
            let is_behind = known_change.is_some_and(|version| version.is_after(position));
            if end == WatchEnd::TimedOut && !is_behind {
                return Ok(());
            }
            sleep_until(began + QUIET_PERIOD).await;
        }
    }

    fn watch<'a>(&'a self, timeout: Duration, until: Option<&'a Version>) -> WatchRequest<'a, K> {
        let namespace = self.namespace.as_deref();
        WatchRequest { api: &self.api, namespace, timeout, patience: self.watch_timeout, until, kind: PhantomData }
    }
}

/// Whether the API server has lost changes that podherd saw. Logs it if so.
fn has_gone_backward<K: WireObject>(position: &Version, present: &Version) -> bool {
    let is_backward = position.is_after(present);
    if is_backward {
        tracing::warn!(
            kind = K::PLURAL,
            from = &*position.0,
            to = &*present.0,
            "the API server's version has gone backward, as after a restore of etcd; going on from a new list"
        );
    }
    is_backward
}

/// The watch can't go on from its position: it has expired, lies in the future, or is followed by garbage.
fn needs_relist(error: &ApiError) -> bool {
    match error {
        ApiError::Refused(refusal) => {
            error.is_expired() || refusal.causes.iter().any(|(reason, _)| reason == "ResourceVersionTooLarge")
        }
        ApiError::Malformed(_) => true,
        ApiError::Unreachable { .. } | ApiError::RateLimited { .. } | ApiError::SwitchedOff(_) => false,
    }
}

/// The oldest version that can be watched from, where a 410 names it: "too old resource version: 12 (345)".
fn oldest_available(error: &ApiError) -> Option<Version> {
    let ApiError::Refused(refusal) = error else { return None };
    let (_, oldest) = refusal.message.strip_prefix("too old resource version: ")?.split_once(" (")?;
    let oldest: u64 = oldest.strip_suffix(')')?.parse().ok()?;
    Some(Version(oldest.to_string().into()))
}

fn retry_delay(error: &ApiError, backoff: Duration) -> Duration {
    if error.is_expired() {
        // The API server works, and its history is getting shorter. Watches that keep expiring still back off.
        backoff / 10
    } else if error.is_forbidden() {
        backoff * FORBIDDEN_BACKOFF_FACTOR
    } else {
        error.retry_after().unwrap_or_default().min(MAX_RETRY_AFTER).max(backoff)
    }
}
