//! `WatchTaskStates`: a subscription, with heartbeats and missing keys woven in.

use std::{collections::BTreeSet, pin::pin, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt};

use super::{
    Limits,
    admission::every,
    requests::{self, FilterFields},
};
use crate::{
    api::{self, Heartbeat, Missing, WatchTaskStatesRequest, watch_task_states_response::Event},
    config::WatchConfig,
    error::{Error, Result, Steps},
    feed::{Filter, Frame, Subscription, Token},
    herd::{Health, Herd},
};

pub struct Watch {
    herd: Arc<Herd>,
    filter: Arc<Filter>,
    expected_keys: BTreeSet<String>,
    resume: Option<Token>,
    heartbeat_interval: Duration,
    missing_after: Duration,
}

impl Watch {
    pub fn new(
        herd: Arc<Herd>,
        request: &WatchTaskStatesRequest,
        config: &WatchConfig,
        limits: &Limits,
    ) -> Result<Self> {
        let WatchTaskStatesRequest { namespaces, label_selector, profiles, keys, expected_keys, resume_token, .. } =
            request;
        let filter = requests::filter(&FilterFields { namespaces, label_selector, profiles, keys }, &herd, limits)?;
        let resume = (!resume_token.is_empty()).then(|| resume_token.parse()).transpose();
        Ok(Self {
            herd,
            filter: filter.into(),
            expected_keys: requests::set("expected_keys", expected_keys, limits)?.into_iter().map(Into::into).collect(),
            resume: resume.map_err(|problem| Error::invalid("resume_token", problem))?,
            heartbeat_interval: config.heartbeat_interval.0,
            missing_after: config.missing_after.0,
        })
    }

    /// Frames are made only as the connection takes them.
    pub fn into_stream(self) -> Steps<Frame> {
        let Self { herd, filter, expected_keys, resume, heartbeat_interval, missing_after } = self;
        let frames = async_stream::stream! {
            let mut health = herd.health();
            while !health.borrow_and_update().is_synced() {
                let beat = heartbeat(&health.borrow(), heartbeat_interval);
                yield Frame::event(resume.unwrap_or_default(), beat);
                let _ = tokio::time::timeout(heartbeat_interval, health.wait_for(Health::is_synced)).await;
            }

            let mut subscription = Subscription::new(herd.feed.clone(), filter.clone(), resume);
            let mut missing = pin!(tokio::time::sleep(missing_after).then(|()| herd.missing(&filter, expected_keys)).fuse());
            let mut ticks = every(heartbeat_interval);
            // Starting from "live" makes a stream that opens on a stale cache say so at once.
            let mut liveness = pin!(liveness_changes(herd.health()));
            let (mut frames, mut events) = (Vec::new(), Vec::new());
            loop {
                let has_more = subscription.read(&mut frames);
                frames.extend(events.drain(..).map(|event| Frame::event(subscription.token(), event)));
                for frame in frames.drain(..) {
                    yield frame;
                }
                tokio::select! {
                    biased;
                    Some(()) = liveness.next() => events.push(heartbeat(&health.borrow(), heartbeat_interval)),
                    _ = ticks.tick() => events.push(heartbeat(&health.borrow(), heartbeat_interval)),
                    keys = &mut missing => events.extend(keys.into_iter().map(|key| Event::Missing(Missing { key }))),
                    () = tokio::task::coop::consume_budget(), if has_more => {}
                    () = subscription.changed() => {}
                }
            }
        };
        frames.map(Ok).boxed()
    }
}

fn liveness_changes(mut health: tokio::sync::watch::Receiver<Health>) -> impl futures::Stream<Item = ()> {
    async_stream::stream! {
        let mut was_live = true;
        while health.wait_for(|health| health.is_live() != was_live).await.is_ok() {
            was_live = !was_live;
            yield;
        }
    }
}

fn heartbeat(health: &Health, interval: Duration) -> Event {
    Event::Heartbeat(Heartbeat {
        live: health.is_live(),
        stale_since: health.stale_since().map(api::timestamp),
        interval: Some(api::duration(interval)),
    })
}
