//! `ResumeNodes`: lifting cordons, and waiting until the nodes can take work.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::Instant;
use tonic::Code;

use super::{
    Drains,
    calls::stored_record,
    hold::{Hold, some_of},
    record::Record,
    story::count,
};
use crate::{
    api::{self, ResumeNodesRequest, ResumeNodesResponse, ResumeStep},
    cluster::{Freshness, Severity},
    error::{Error, Result, Steps},
    model::{Node, Selector, Text, check_dns_subdomain, time},
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
const PARALLEL_REQUESTS: usize = 16;
/// Node Leases are not watched, since every kubelet writes its own every ten seconds.
const HEARTBEAT_POLL: Duration = Duration::from_secs(2);
/// Folds a burst of changes into one look at all the nodes.
const REST: Duration = Duration::from_millis(20);
const TROUBLES: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];

struct Resumption {
    drains: Arc<Drains>,
    request: ResumeNodesRequest,
    selector: Option<Selector>,
    /// A node stays selected once it has been, since resuming it can change its labels.
    nodes: BTreeMap<Text, Selected>,
    shortfall: Option<Hold>,
    unsent: Vec<(ResumeStep, Text, Hold)>,
}

#[derive(Default)]
struct Selected {
    told: Option<(ResumeStep, Hold)>,
    /// Its Lease's last renewal, and when that was read.
    heartbeat: Option<(Option<Timestamp>, Instant)>,
}

impl Drains {
    pub async fn resume(self: &Arc<Self>, request: ResumeNodesRequest) -> Result<Steps<ResumeNodesResponse>> {
        let selector: Selector = request.label_selector.parse().map_err(|it| Error::invalid("label_selector", it))?;
        let selector = Some(selector).filter(|selector| !selector.0.is_empty());
        if selector.is_none() && request.nodes.is_empty() {
            return Err(Error::invalid("nodes", "name the nodes, or give a label_selector"));
        }
        request
            .nodes
            .iter()
            .try_for_each(|name| check_dns_subdomain(name))
            .map_err(|it| Error::invalid("nodes", it))?;
        let names = BTreeSet::from_iter(request.nodes.iter().cloned());
        if request.min_nodes < 0 || selector.is_none() && request.min_nodes > count(names.len()) {
            return Err(Error::invalid("min_nodes", "it must be between zero and the number of nodes selected"));
        }
        let timeout = api::from_duration("timeout", request.timeout)?.filter(|timeout| !timeout.is_zero());
        let deadline = Instant::now() + time::Period::from(timeout.unwrap_or(DEFAULT_TIMEOUT)).0;
        self.require_whole_cluster()?;
        self.herd.health().borrow().require::<Node>()?;

        let named = stream::iter(names).map(|name| async move { self.current_node(&name).await.map(Arc::new) });
        let mut nodes: Vec<Arc<Node>> = named.buffered(PARALLEL_REQUESTS).try_collect().await?;
        if selector.is_some() {
            let filter = Some(("labelSelector", request.label_selector.as_str()));
            nodes.extend(self.herd.api.list(None, filter, Freshness::Current, |_| true).await?.objects);
        }
        if nodes.is_empty() && request.min_nodes == 0 {
            return Err(Error::not_found(
                "NODE_NOT_FOUND",
                "no node matches label_selector; min_nodes would wait for some",
            ));
        }
        let (drains, unsent) = (self.clone(), Vec::new());
        let mut resumption = Resumption { drains, request, selector, nodes: BTreeMap::new(), shortfall: None, unsent };
        resumption.select(nodes).await?;
        Ok(resumption.run(deadline).boxed())
    }

    /// Lifts the node's cordon, if that is allowed, and clears its drain. Says what there is to tell of it.
    async fn release(&self, node: Node, request: &ResumeNodesRequest) -> Result<Option<(ResumeStep, Hold)>> {
        let edit = |node: &Node| {
            let record = stored_record(node, Timestamp::now())?;
            let lifts =
                node.unschedulable && (request.lift_other_cordons || record.as_ref().is_some_and(|it| it.cordoned));
            let mut patch = Record::erasure(node, record.as_ref());
            if lifts {
                patch["spec"]["unschedulable"] = serde_json::Value::Null;
            }
            let is_needed = lifts || Record::is_on(node);
            Ok(((is_needed && !request.dry_run).then_some(patch), (lifts, is_needed)))
        };
        let (node, (lifts, was_needed)) = self.edit_known_node(node, edit).await?;
        let what = if lifts { "its cordon is lifted" } else { "podherd's marks are taken off it" };
        if request.dry_run {
            let would = if lifts { "its cordon would be lifted" } else { "podherd's marks would be taken off it" };
            let reason = if lifts { "Uncordon" } else { "ClearMarks" };
            return Ok(was_needed.then(|| (ResumeStep::Planned, Hold::new(reason, would))));
        }
        if was_needed {
            self.announce(&node, Severity::Normal, "Resumed", what);
        }
        self.until_cached(&node).await?;
        Ok(lifts.then(|| (ResumeStep::Uncordoned, Hold::new("Uncordoned", what))))
    }
}

impl Resumption {
    fn run(mut self, deadline: Instant) -> impl futures::Stream<Item = Result<ResumeNodesResponse>> {
        let (mut changes, mut health) = (self.drains.herd.node_changes(), self.drains.herd.health());
        async_stream::try_stream! {
            loop {
                let is_current = health.borrow_and_update().require::<Node>();
                if is_current.is_ok() {
                    self.select_newcomers().await?;
                    self.read_heartbeats().await?;
                }
                let (ready, wanted) = self.judge(is_current.err());
                let is_done = ready >= wanted && self.shortfall.is_none();
                if is_done && !self.request.dry_run {
                    let done = Hold::new("Resumed", format!("{ready} of {} nodes take pods", self.nodes.len()));
                    self.unsent.push((ResumeStep::Done, Text::default(), done));
                }
                for (step, node, Hold { reason, message, .. }) in std::mem::take(&mut self.unsent) {
                    let (step, node, reason, time) = (step.into(), node.into(), reason.into(), Some(api::timestamp(Timestamp::now())));
                    yield ResumeNodesResponse { step, node, reason, message, time, ready, wanted };
                }
                if is_done || self.request.dry_run {
                    break;
                }
                if deadline <= Instant::now() {
                    Err(self.timed_out())?;
                }
                let _ = tokio::time::timeout_at(deadline.min(Instant::now() + HEARTBEAT_POLL), changes.next()).await;
                tokio::time::sleep(REST).await;
                changes = self.drains.herd.node_changes();
            }
        }
    }

    async fn select(&mut self, mut nodes: Vec<Arc<Node>>) -> Result<()> {
        nodes.retain(|node| self.nodes.insert(node.meta.name.clone(), Selected::default()).is_none());
        let (drains, request) = (&*self.drains, &self.request);
        let releases = Vec::from_iter(nodes.into_iter().map(|node| async move {
            (node.meta.name.clone(), drains.release(Arc::unwrap_or_clone(node), request).await)
        }));
        // One node's failure does not keep the others cordoned.
        for (name, told) in stream::iter(releases).buffered(PARALLEL_REQUESTS).collect::<Vec<_>>().await {
            match told {
                Err(deleted) if deleted.code == Code::NotFound => {}
                told => self.unsent.extend(told?.map(|(step, hold)| (step, name, hold))),
            }
        }
        Ok(())
    }

    async fn select_newcomers(&mut self) -> Result<()> {
        let Some(selector) = &self.selector else { return Ok(()) };
        let is_new =
            |node: &&Arc<Node>| selector.matches(&node.meta.labels) && !self.nodes.contains_key(&node.meta.name);
        let newcomers = Vec::from_iter(self.drains.herd.cache().nodes.iter().filter(is_new).cloned());
        // A node that came to match by being drained since this call began is not this call's to resume.
        let (drained, others) = newcomers.into_iter().partition::<Vec<_>, _>(|node| Record::is_on(node));
        self.nodes.extend(drained.iter().map(|node| (node.meta.name.clone(), Selected::default())));
        self.select(others).await
    }

    /// Reads the Leases of the nodes that lack nothing else.
    async fn read_heartbeats(&mut self) -> Result<()> {
        let (herd, max_age, now) = (&self.drains.herd, self.drains.config.max_heartbeat_age.0, Timestamp::now());
        let due = self.nodes.iter_mut().filter(|(name, selected)| {
            let is_silent = |node: &Arc<Node>| {
                unfitness(node, selected.renewed(), max_age, now).is_some_and(|it| it.reason == STALE)
            };
            selected.heartbeat.is_none_or(|(_, read)| read.elapsed() >= HEARTBEAT_POLL)
                && herd.cache().node(name).is_some_and(is_silent)
        });
        let reads = Vec::from_iter(due.map(|(name, selected)| async move {
            match herd.api.node_heartbeat(name).await {
                Err(error) if error.code() == Some(403) => return Err(error.into()),
                renewed => selected.heartbeat = Some((renewed.unwrap_or_default(), Instant::now())),
            }
            Ok(())
        }));
        stream::iter(reads).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    /// Tells what has changed, and gives how many nodes are ready and how many have to be.
    fn judge(&mut self, staleness: Option<Error>) -> (i32, i32) {
        let (cache, now) = (self.drains.herd.cache(), Timestamp::now());
        let (mut ready, mut awaited) = (0, 0);
        for (name, selected) in &mut self.nodes {
            let would_lift = || self.unsent.iter().any(|(_, node, hold)| node == name && hold.reason == "Uncordon");
            let (step, hold) = match cache.node(name) {
                None => (ResumeStep::Skipped, Hold::new("NodeDeleted", "it has been deleted")),
                Some(node) if node.unschedulable && !(self.request.dry_run && would_lift()) => {
                    let message = "someone else has cordoned it; lift_other_cordons would lift that";
                    (ResumeStep::Skipped, Hold::new("Cordoned", message))
                }
                Some(node) => match unfitness(node, selected.renewed(), self.drains.config.max_heartbeat_age.0, now) {
                    Some(hold) => (ResumeStep::Waiting, hold),
                    None => (ResumeStep::Ready, Hold::new("Ready", "it is healthy")),
                },
            };
            ready += i32::from(step == ResumeStep::Ready);
            awaited += i32::from(step != ResumeStep::Skipped);
            if selected.told.replace((step, hold.clone())) != selected.told {
                self.unsent.push((step, name.clone(), hold));
            }
        }
        let least = self.request.min_nodes;
        let too_few = || Hold::new("TooFewNodes", format!("min_nodes is {least}, and {awaited} could take pods"));
        let shortfall = staleness.map(|stale| Hold::new(Hold::CACHE_STALE, stale.message));
        let shortfall = shortfall.or_else(|| (awaited < least).then(too_few));
        if self.shortfall != shortfall {
            self.unsent.extend(shortfall.clone().map(|hold| (ResumeStep::Waiting, Text::default(), hold)));
            self.shortfall = shortfall;
        }
        (ready, awaited.max(least))
    }

    fn timed_out(&self) -> Error {
        let nodes = self.nodes.iter().filter_map(|(name, selected)| match &selected.told {
            Some((ResumeStep::Waiting, hold)) => Some(format!("{name} ({})", hold.reason)),
            _ => None,
        });
        let awaited = some_of(self.shortfall.iter().map(|hold| hold.message.clone()).chain(nodes));
        Error::new(Code::DeadlineExceeded, "RESUME_TIMED_OUT", format!("the nodes were not healthy in time: {awaited}"))
    }
}

impl Selected {
    fn renewed(&self) -> Option<Timestamp> {
        self.heartbeat?.0
    }
}

const STALE: &str = "StaleHeartbeat";

/// What keeps the node from taking work. A machine that was switched off stays Ready for most of a minute.
fn unfitness(node: &Node, lease_renewed: Option<Timestamp>, max_age: Duration, now: Timestamp) -> Option<Hold> {
    let Some(ready) = node.condition("Ready").filter(|ready| ready.status == Some(true)) else {
        return Some(Hold::new(
            "NotReady",
            if node.is_unreachable() { "it is unreachable" } else { "it is not Ready" },
        ));
    };
    if let Some(trouble) = TROUBLES.iter().find(|kind| node.condition(kind).is_some_and(|it| it.status == Some(true))) {
        return Some(Hold::new(trouble, format!("it has the condition {trouble}")));
    }
    let is_fresh = ready.heartbeat.max(lease_renewed).is_some_and(|beat| now <= time::after(beat, max_age));
    (!is_fresh)
        .then(|| Hold::new(STALE, format!("its kubelet has not been heard from for {}", time::friendly(max_age))))
}
