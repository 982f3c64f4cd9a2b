//! `WatchTaskStates` and `WatchJobStates`: a subscription, with heartbeats and missing keys woven in.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};

use super::{
    Cluster, ServerOptions,
    admission::every,
    jobs,
    requests::{self, FilterFields},
};
use crate::{
    api::{self, Heartbeat, Missing, WatchJobStatesRequest, WatchTaskStatesRequest, watch_task_states_response::Event},
    error::{Error, Result, Steps},
    feed::{Filter, Frame, Token},
    lookup::{KeyFinding, MissingKeys},
    model::Job,
    runner::{Health, View},
    work::Kind,
};

pub struct StateStream {
    kind: Kind,
    view: View,
    missing_keys: MissingKeys,
    filter: Arc<Filter>,
    expected_keys: BTreeSet<String>,
    resume: Option<Token>,
    allows_batches: bool,
    heartbeat_interval: Duration,
    missing_after: Duration,
}

impl StateStream {
    pub fn of_tasks(cluster: &Cluster, request: &WatchTaskStatesRequest, config: &ServerOptions) -> Result<Self> {
        let limits = &config.limits;
        let WatchTaskStatesRequest { namespaces, label_selector, profiles, keys, expected_keys, resume_token, .. } =
            request;
        let filter =
            requests::filter(&FilterFields { namespaces, label_selector, profiles, keys }, &cluster.view, limits)?;
        let expected_keys =
            requests::set("expected_keys", expected_keys, limits)?.into_iter().map(Into::into).collect();
        let stream = Self::new(Kind::Task, cluster, filter, resume_token, config)?;
        Ok(Self { expected_keys, allows_batches: request.allow_batches, ..stream })
    }

    pub fn of_jobs(cluster: &Cluster, request: &WatchJobStatesRequest, config: &ServerOptions) -> Result<Self> {
        let WatchJobStatesRequest { namespaces, label_selector, names, resume_token, .. } = request;
        let filter = jobs::filter(namespaces, label_selector, names, &cluster.view, &config.limits)?;
        cluster.view.health().borrow().require_right_to_jobs()?;
        let stream = Self::new(Kind::Job, cluster, filter, resume_token, config)?;
        Ok(Self { allows_batches: request.allow_batches, ..stream })
    }

    fn new(kind: Kind, cluster: &Cluster, filter: Filter, resume_token: &str, config: &ServerOptions) -> Result<Self> {
        let resume = if resume_token.is_empty() { Ok(None) } else { resume_token.parse().map(Some) };
        Ok(Self {
            kind,
            view: cluster.view.clone(),
            missing_keys: cluster.missing_keys.clone(),
            filter: filter.into(),
            expected_keys: BTreeSet::new(),
            resume: resume.map_err(|problem| Error::invalid("resume_token", problem))?,
            allows_batches: false,
            heartbeat_interval: config.heartbeat_interval,
            missing_after: config.missing_after,
        })
    }

    /// Frames are made only as the connection takes them.
    pub fn into_stream(self) -> Steps<Frame> {
        let Self {
            kind,
            view,
            missing_keys,
            filter,
            expected_keys,
            resume,
            allows_batches,
            heartbeat_interval,
            missing_after,
        } = self;
        let is_ready = if kind == Kind::Job { Health::has_jobs } else { Health::is_synced };
        let heartbeat = move |health: &Health| heartbeat(kind, health, heartbeat_interval);
        let frames = async_stream::try_stream! {
            let mut health = view.health();
            while !is_ready(&health.borrow_and_update()) {
                let right = if kind == Kind::Job { health.borrow().require_right_to_jobs() } else { Ok(()) };
                right?;
                let beat = heartbeat(&health.borrow());
                yield Frame::event(resume.unwrap_or_default(), beat);
                let _ = tokio::time::timeout(heartbeat_interval, health.wait_for(is_ready)).await;
            }

            // A caller that comes from another replica must not see a task run again whose verdict it had there.
            // Where the store is down, the first heartbeat says so.
            let mut catch_up = pin!(view.catch_up_with_store());
            while tokio::time::timeout(heartbeat_interval, &mut catch_up).await.is_err() {
                let beat = heartbeat(&health.borrow());
                yield Frame::event(resume.unwrap_or_default(), beat);
            }

            let mut subscription = view.subscribe(kind, filter.clone(), resume);
            let findings = tokio::time::sleep(missing_after).map(|()| missing_keys.find(&filter, expected_keys));
            let mut findings = pin!(findings.flatten_stream().fuse());
            let mut ticks = every(heartbeat_interval);
            // Starting from "live" makes a stream that opens on a stale cache say so at once.
            let mut liveness = pin!(liveness_changes(kind, view.health()));
            let (mut frames, mut events) = (Vec::new(), Vec::new());
            loop {
                let has_more = subscription.read(&mut frames);
                frames.extend(events.drain(..).map(|event| Frame::event(subscription.token(), event)));
                if allows_batches {
                    Frame::join_into_batches(&mut frames);
                }
                for frame in frames.drain(..) {
                    yield frame;
                }
                tokio::select! {
                    biased;
                    Some(()) = liveness.next() => events.push(heartbeat(&health.borrow())),
                    _ = ticks.tick() => events.push(heartbeat(&health.borrow())),
                    Some(found) = findings.next() => frames.extend(found.into_iter().map(|it| frame_of(it, subscription.token()))),
                    () = tokio::task::yield_now(), if has_more => {}
                    () = subscription.changed(), if !has_more => {}
                }
            }
        };
        frames.boxed()
    }
}

fn frame_of(finding: KeyFinding, token: Token) -> Frame {
    match finding {
        KeyFinding::InHistory(task) => Frame::snapshot(token, task),
        KeyFinding::Missing(key) => Frame::event(token, Event::Missing(Missing { key })),
    }
}

/// Yields whenever a watch that this kind needs, or the store, goes down or comes back.
fn liveness_changes(kind: Kind, mut health: tokio::sync::watch::Receiver<Health>) -> impl futures::Stream<Item = ()> {
    let read = move |health: &Health| {
        (health.is_live() && (kind == Kind::Task || health.is_up::<Job>()), health.store_outage().is_none())
    };
    async_stream::stream! {
        let mut last = (true, true);
        while let Ok(now) = health.wait_for(|health| read(health) != last).await.map(|health| read(&health)) {
            last = now;
            yield;
        }
    }
}

fn heartbeat(kind: Kind, health: &Health, interval: Duration) -> Event {
    let stale_since = if kind == Kind::Job { health.jobs_out_of_date_since() } else { health.out_of_date_since() };
    Event::Heartbeat(Heartbeat {
        live: stale_since.is_none(),
        stale_since: stale_since.map(api::timestamp),
        interval: Some(api::duration(interval)),
        store_down_since: health.store_outage().map(|outage| api::timestamp(outage.since)),
    })
}
