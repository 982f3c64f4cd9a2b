//! `DrainNode`, `ListDrains` and `CancelDrain`.

use std::sync::Arc;

use futures::{StreamExt, stream};
use jiff::Timestamp;

use super::{
    Drains,
    hold::Hold,
    options::Options,
    preview,
    record::{Record, State, Unreadable},
    roster::Key,
    rules,
    scene::Scene,
    story,
};
use crate::{
    api::{self, *},
    cluster::Severity,
    error::{Error, Result, Steps},
    model::{Node, check_dns_subdomain},
};

/// The node's record, if it has one. A damaged one counts as none, and a newer podherd's is left alone.
pub(super) fn stored_record(node: &Node, now: Timestamp) -> Result<Option<Record>> {
    match Record::read(node, now) {
        Err(newer @ Unreadable::Newer(_)) => {
            Err(Error::precondition("NEWER_FORMAT", format!("the node {} is left alone: {newer}", node.meta.name)))
        }
        other => Ok(other.unwrap_or_default()),
    }
}

/// What a `DrainNode` call means for its node.
#[derive(Clone, Copy, PartialEq)]
enum Effect {
    Begins,
    Changes,
    Attaches,
}

impl Drains {
    pub async fn drain(self: &Arc<Self>, request: DrainNodeRequest) -> Result<Steps<DrainNodeResponse>> {
        check_dns_subdomain(&request.node).map_err(|problem| Error::invalid("node", problem))?;
        Options::default().updated(&request)?;
        self.require_whole_cluster()?;
        super::require_current(&self.herd.health().borrow())?;
        if request.dry_run {
            return self.preview(&request).await;
        }

        // A node that nobody could drain is not cordoned.
        let (node, access) = tokio::join!(self.current_node(&request.node), self.herd.leases.check_access());
        let node = node?;
        access.map_err(|error| {
            let mut error = Error::from(error);
            if error.code == tonic::Code::NotFound {
                error = Error::precondition("LEASE_NAMESPACE_MISSING", error);
            }
            error.message = format!("a drain needs a Lease (leases.namespace), but {error}");
            error
        })?;
        let edit = |node: &Node| {
            let (record, effect) = self.record_for(node, &request)?;
            let patch = (effect != Effect::Attaches).then(|| record.patch(node, self.config.label.as_ref()));
            // Listening begins before the write, which is what sets the drain off.
            let story = self.roster.story(&Key::of(node, &record));
            Ok((patch, (story.listen(), story, record, effect)))
        };
        let (node, (steps, _untold, record, effect)) = self.edit_known_node(node, edit).await?;

        let (name, options) = (&node.meta.name, record.options.describe());
        match effect {
            Effect::Begins => self.announce(&node, Severity::Normal, "DrainStarted", &format!("with {options}")),
            Effect::Changes => self.announce(&node, Severity::Normal, "DrainChanged", &format!("now with {options}")),
            Effect::Attaches => {}
        }
        self.until_cached(&node).await?;
        self.enqueue(name);
        self.follow(Key::of(&node, &record));

        let opening = if effect == Effect::Begins {
            Hold::new("Started", format!("the node {name} is cordoned, and its drain begins with {options}"))
        } else {
            Hold::new(
                "Attached",
                format!("the node {name} has been draining since {:.0}, with {options}", record.started),
            )
        };
        let opening = story::step(DrainStep::Cordoned, None, opening, self.remaining(&node, &record));
        Ok(stream::once(std::future::ready(Ok(opening))).chain(steps).boxed())
    }

    fn record_for(&self, node: &Node, request: &DrainNodeRequest) -> Result<(Record, Effect)> {
        let now = Timestamp::now();
        let (mut record, is_new) = match stored_record(node, now)? {
            Some(record) if node.unschedulable && record.is_open(now) => (record, false),
            earlier => (Record::begin(node, earlier, self.config.label.as_ref(), now), true),
        };
        let options = record.options.updated(request)?;
        let effect = match (is_new, std::mem::replace(&mut record.options, options) == options) {
            (true, _) => Effect::Begins,
            (false, false) => Effect::Changes,
            (false, true) => Effect::Attaches,
        };
        Ok((record, effect))
    }

    async fn preview(&self, request: &DrainNodeRequest) -> Result<Steps<DrainNodeResponse>> {
        let node = Arc::new(self.current_node(&request.node).await?);
        let pods = self.pods_on(&node).await?.objects;
        let (record, _) = self.record_for(&node, request)?;
        let scene = Scene::gather(&self.herd, node, record, pods, Timestamp::now());
        Ok(stream::iter(preview::steps(&scene, &self.config)).map(Ok).boxed())
    }

    pub async fn list(&self, _: ListDrainsRequest) -> Result<ListDrainsResponse> {
        self.require_whole_cluster()?;
        super::require_current(&self.herd.health().borrow())?;
        let mut nodes = Vec::from_iter(self.herd.cache().nodes.iter().filter(|node| Record::is_on(node)).cloned());
        nodes.sort_unstable_by(|a, b| a.meta.name.cmp(&b.meta.name));
        let now = Timestamp::now();
        let drains = nodes.iter().filter_map(|node| Some((node, Record::in_force(node, now)?)));
        let drains = drains.map(|(node, record)| async move { self.describe(node, &record).await });
        Ok(ListDrainsResponse { drains: futures::future::join_all(drains).await })
    }

    pub async fn cancel(&self, request: CancelDrainRequest) -> Result<CancelDrainResponse> {
        check_dns_subdomain(&request.node).map_err(|problem| Error::invalid("node", problem))?;
        self.require_whole_cluster()?;
        let edit = |node: &Node| {
            let record = stored_record(node, Timestamp::now())?.filter(|_| node.unschedulable);
            let mut record = record.ok_or_else(|| {
                Error::not_found("DRAIN_NOT_FOUND", format!("the node {} has no drain", node.meta.name))
            })?;
            let is_draining = record.state == State::Draining;
            if is_draining {
                record.state = State::Cancelled;
                record.notes.clear();
            }
            Ok((is_draining.then(|| record.patch(node, None)), (record, is_draining)))
        };
        let (node, (record, was_draining)) = self.edit_node(&request.node, edit).await?;
        if was_draining {
            self.announce(&node, Severity::Normal, "DrainCancelled", "the node stays cordoned");
            // The cancellation is stored, however late the cache is.
            let _ = self.until_cached(&node).await;
        }
        Ok(CancelDrainResponse { drain: Some(self.describe(&node, &record).await) })
    }

    async fn describe(&self, node: &Node, record: &Record) -> Drain {
        let mut waits = Vec::new();
        if record.state == State::Draining {
            // The roster is about to start a session if it has not, unless the drain has ended meanwhile.
            let story = self.roster.story(&Key::of(node, record));
            waits = tokio::time::timeout(crate::herd::CACHE_LAG / 10, story.waits()).await.unwrap_or_default();
        }
        let state = match record.state {
            State::Draining if waits.iter().any(|wait| wait.reason == Hold::QUEUED) => DrainState::Queued,
            State::Draining => DrainState::Draining,
            State::Drained => DrainState::Drained,
            State::TimedOut => DrainState::TimedOut,
            State::Cancelled => DrainState::Cancelled,
        };
        let hold = |DrainNodeResponse { namespace, pod_name, uid, reason, message, until, .. }| DrainHold {
            namespace,
            pod_name,
            uid,
            reason,
            message,
            until,
        };
        Drain {
            node: node.meta.name.to_string(),
            state: state.into(),
            start_time: Some(api::timestamp(record.started)),
            request: Some(record.options.to_request(self.herd.name(), &node.meta.name)),
            last_forced_time: record.last_forced.map(api::timestamp),
            remaining: story::count(self.remaining(node, record)),
            holds: waits.into_iter().map(hold).collect(),
        }
    }

    fn remaining(&self, node: &Node, record: &Record) -> usize {
        let cache = self.herd.cache();
        cache
            .pods_on(&node.meta.name)
            .filter(|pod| rules::exemption(pod, record.started, &self.config).is_none())
            .count()
    }
}
