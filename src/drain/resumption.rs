//! Putting nodes back into service: lifting their cordons, and waiting until they can take work.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use jiff::Timestamp;
use tokio::time::Instant;

use super::{
    DrainError, Drains, PARALLEL_REQUESTS, Result, Unfit,
    node_requests::{Edit, stored_record},
    plan::{DrainRecord, readiness, some_of},
    roll,
};
use crate::{
    cluster::{Freshness, Severity},
    model::{Node, Selector, Text, time::Period},
};

#[derive(Clone, Debug)]
pub struct ResumeProgress {
    pub event: ResumeEvent,
    /// Empty for an event about all the nodes.
    pub node: Text,
    pub time: Timestamp,
    /// How many nodes are healthy, and how many have to be.
    pub ready: usize,
    pub wanted: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub enum ResumeEvent {
    WouldUncordon,
    WouldClearMarks,
    Uncordoned,
    /// The node is not waited for, since it is gone.
    Deleted,
    /// The node is not waited for, since someone else has cordoned it.
    CordonedByOther,
    Unfit(Unfit),
    Ready,
    /// The watch on nodes is down, as this says.
    CacheStale(String),
    TooFewNodes {
        min_nodes: usize,
        available: usize,
    },
    Done {
        ready: usize,
        selected: usize,
    },
}

impl ResumeEvent {
    pub fn message(&self) -> String {
        match self {
            Self::WouldUncordon => "its cordon would be lifted".into(),
            Self::WouldClearMarks => "podherd's marks would be taken off it".into(),
            Self::Uncordoned => "its cordon is lifted".into(),
            Self::Deleted => "it has been deleted".into(),
            Self::CordonedByOther => {
                "someone else has cordoned it; the option lift_other_cordons would lift that".into()
            }
            Self::Unfit(unfit) => unfit.message(),
            Self::Ready => "it is healthy".into(),
            Self::CacheStale(why) => why.clone(),
            Self::TooFewNodes { min_nodes, available } => {
                format!("min_nodes is {min_nodes}, and {available} could take pods")
            }
            Self::Done { ready, selected } => format!("{ready} of {selected} nodes take pods"),
        }
    }
}

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);
/// How often a node's Lease is read. They are not watched, since every kubelet writes its own every ten seconds.
const HEARTBEAT_POLL: Duration = Duration::from_secs(2);
/// Folds a burst of changes into one look at all the nodes.
const DEBOUNCE: Duration = Duration::from_millis(20);

/// The nodes to resume, and how.
#[derive(Clone, Debug, Default)]
pub struct NodesToResume {
    pub nodes: BTreeSet<String>,
    /// A label selector, with the text that it was parsed from.
    pub selector: Option<(Selector, String)>,
    pub min_nodes: usize,
    pub timeout: Option<Period>,
    pub lift_other_cordons: bool,
    pub dry_run: bool,
}

struct Resumption {
    drains: Arc<Drains>,
    resume: NodesToResume,
    /// A node stays selected once it has been, since resuming it can change its labels.
    nodes: BTreeMap<Text, Selected>,
    /// What the resumption waits for, other than a node.
    shortfall: Option<ResumeEvent>,
    unsent: Vec<(Text, ResumeEvent)>,
}

#[derive(Default)]
struct Selected {
    reported: Option<ResumeEvent>,
    /// A dry run has found that its cordon would be lifted.
    would_be_uncordoned: bool,
    lease_renewed: Option<Timestamp>,
    lease_read: Option<Instant>,
}

/// How many nodes are healthy, and how many have to be.
struct Count {
    ready: usize,
    wanted: usize,
}

/// What putting one node back into service takes.
#[derive(Clone, Copy, PartialEq)]
enum Release {
    Nothing,
    ClearMarks,
    Uncordon,
}

/// Takes the nodes' drains and cordons off. The stream then waits until the nodes are healthy.
pub async fn resume_nodes(
    drains: &Arc<Drains>,
    resume: NodesToResume,
) -> Result<BoxStream<'static, Result<ResumeProgress>>> {
    let deadline = Instant::now() + resume.timeout.map_or(DEFAULT_TIMEOUT, |timeout| timeout.0);
    drains.require_whole_cluster()?;
    drains.view.health().borrow().require::<Node>().map_err(DrainError::NotWatching)?;

    // A node whose turn a roll keeps open can be resumed after its deletion.
    let unresumed = &roll::unresumed_among(drains, &resume.nodes);
    let read = |name: String| async move {
        match drains.read_node(&name).await {
            Err(error) if error.is_node_missing() && unresumed.contains(&*name) => Ok(None),
            read => read.map(|node| Some(Arc::new(node))),
        }
    };
    let named: Vec<_> = stream::iter(resume.nodes.clone()).map(read).buffered(PARALLEL_REQUESTS).try_collect().await?;
    let mut nodes = Vec::from_iter(named.into_iter().flatten());
    if let Some((_, selector)) = &resume.selector {
        let filter = Some(("labelSelector", selector.as_str()));
        nodes.extend(drains.api.list(None, filter, Freshness::Current, |_| true).await?.objects);
    }
    if nodes.is_empty() && unresumed.is_empty() && resume.min_nodes == 0 {
        return Err(DrainError::NoNodeMatches);
    }
    let mut resumption =
        Resumption { drains: drains.clone(), resume, nodes: BTreeMap::new(), shortfall: None, unsent: Vec::new() };
    resumption.select(nodes).await?;
    for name in unresumed {
        resumption.nodes.entry(name.clone()).or_default();
    }
    if !resumption.resume.dry_run {
        roll::note_resumed(drains, &resumption.nodes.keys().cloned().collect()).await?;
    }
    Ok(resumption.run(deadline).boxed())
}

/// Lifts the node's cordon, if that is allowed, and clears its drain. Returns what there is to report.
async fn release(drains: &Drains, node: Node, resume: &NodesToResume) -> Result<Option<ResumeEvent>> {
    let edit = |node: &Node| {
        let record = stored_record(node, drains.view.now())?;
        let may_uncordon = resume.lift_other_cordons || record.as_ref().is_some_and(|record| record.cordoned);
        let mut patch = DrainRecord::erasure(node, record.as_ref());
        let outcome = if node.unschedulable && may_uncordon {
            patch["spec"]["unschedulable"] = serde_json::Value::Null;
            Release::Uncordon
        } else if DrainRecord::is_on(node) {
            Release::ClearMarks
        } else {
            Release::Nothing
        };
        let writes = outcome != Release::Nothing && !resume.dry_run;
        Ok(Edit { patch: writes.then_some(patch), outcome })
    };
    let (node, release) = drains.edit_node(node, edit).await?;
    if resume.dry_run {
        return Ok(match release {
            Release::Nothing => None,
            Release::ClearMarks => Some(ResumeEvent::WouldClearMarks),
            Release::Uncordon => Some(ResumeEvent::WouldUncordon),
        });
    }
    match release {
        Release::Nothing => {}
        Release::ClearMarks => drains.announce(&node, Severity::Normal, "Resumed", "podherd's marks are taken off it"),
        Release::Uncordon => drains.announce(&node, Severity::Normal, "Resumed", "its cordon is lifted"),
    }
    drains.until_cached(&node).await?;
    Ok((release == Release::Uncordon).then_some(ResumeEvent::Uncordoned))
}

impl Resumption {
    fn run(mut self, deadline: Instant) -> impl Stream<Item = Result<ResumeProgress>> {
        let health = self.drains.view.health();
        async_stream::try_stream! {
            loop {
                self.drains.view.until_readable().await;
                let mut changes = self.drains.view.node_changes();
                let staleness = health.borrow().require::<Node>().err().map(|stale| stale.message);
                if staleness.is_none() {
                    self.select_newcomers().await?;
                    self.read_heartbeats().await?;
                }
                let Count { ready, wanted } = self.review(staleness);
                let is_done = ready >= wanted && self.shortfall.is_none();
                if is_done && !self.resume.dry_run {
                    self.unsent.push((Text::default(), ResumeEvent::Done { ready, selected: self.nodes.len() }));
                }
                for (node, event) in std::mem::take(&mut self.unsent) {
                    yield ResumeProgress { event, node, time: self.drains.view.now(), ready, wanted };
                }
                if is_done || self.resume.dry_run {
                    break;
                }
                if deadline <= Instant::now() {
                    Err(self.timed_out())?;
                }
                let _ = tokio::time::timeout_at(deadline.min(Instant::now() + HEARTBEAT_POLL), changes.next()).await;
                tokio::time::sleep(DEBOUNCE).await;
            }
        }
    }

    /// Adds the nodes that are not selected yet, and releases them.
    async fn select(&mut self, nodes: Vec<Arc<Node>>) -> Result<()> {
        let drains = &*self.drains;
        let resume = &self.resume;
        let mut releases = Vec::new();
        for node in nodes {
            let name = node.meta.name.clone();
            if !self.nodes.contains_key(&name) {
                self.nodes.insert(name.clone(), Selected::default());
                releases.push(async move { (name, release(drains, Arc::unwrap_or_clone(node), resume).await) });
            }
        }
        // Finishes all of them first, so that one node's failure does not keep the others cordoned.
        let released: Vec<_> = stream::iter(releases).buffered(PARALLEL_REQUESTS).collect().await;
        for (name, outcome) in released {
            match outcome {
                Ok(Some(event)) => {
                    self.nodes.entry(name.clone()).or_default().would_be_uncordoned =
                        event == ResumeEvent::WouldUncordon;
                    self.unsent.push((name, event));
                }
                Ok(None) => {}
                Err(error) if error.is_node_missing() => {}
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    async fn select_newcomers(&mut self) -> Result<()> {
        let Some((selector, _)) = &self.resume.selector else { return Ok(()) };
        let is_new =
            |node: &&Arc<Node>| selector.matches(&node.meta.labels) && !self.nodes.contains_key(&node.meta.name);
        let newcomers = Vec::from_iter(self.drains.view.cache().nodes.iter().filter(is_new).cloned());
        // Releases no node that came to match by being drained since this call began.
        let (drained, others) = newcomers.into_iter().partition::<Vec<_>, _>(|node| DrainRecord::is_on(node));
        self.nodes.extend(drained.iter().map(|node| (node.meta.name.clone(), Selected::default())));
        self.select(others).await
    }

    /// Reads the Leases of the nodes that lack nothing but a heartbeat.
    async fn read_heartbeats(&mut self) -> Result<()> {
        let drains = &*self.drains;
        let mut reads = Vec::new();
        for (name, selected) in &mut self.nodes {
            let is_due = selected.lease_read.is_none_or(|read| read.elapsed() >= HEARTBEAT_POLL);
            let fitness = drains.view.cache().node(name).map(|node| selected.check(node, drains));
            if is_due && matches!(fitness, Some(Err(Unfit::StaleHeartbeat(_)))) {
                reads.push(selected.read_lease(name, drains));
            }
        }
        stream::iter(reads).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }

    /// Queues an event for each thing that has changed, and counts the nodes.
    fn review(&mut self, staleness: Option<String>) -> Count {
        let cache = self.drains.view.cache();
        let mut ready = 0;
        let mut available = 0;
        for (name, selected) in &mut self.nodes {
            let event = match cache.node(name) {
                None => ResumeEvent::Deleted,
                Some(node) if node.unschedulable && !selected.would_be_uncordoned => ResumeEvent::CordonedByOther,
                Some(node) => {
                    selected.check(node, &self.drains).map_or_else(ResumeEvent::Unfit, |()| ResumeEvent::Ready)
                }
            };
            ready += usize::from(event == ResumeEvent::Ready);
            available += usize::from(matches!(event, ResumeEvent::Ready | ResumeEvent::Unfit(_)));
            if selected.reported.as_ref() != Some(&event) {
                selected.reported = Some(event.clone());
                self.unsent.push((name.clone(), event));
            }
        }
        let min_nodes = self.resume.min_nodes;
        let shortfall = match staleness {
            Some(why) => Some(ResumeEvent::CacheStale(why)),
            None if available < min_nodes => Some(ResumeEvent::TooFewNodes { min_nodes, available }),
            None => None,
        };
        if self.shortfall != shortfall {
            self.unsent.extend(shortfall.clone().map(|event| (Text::default(), event)));
            self.shortfall = shortfall;
        }
        Count { ready, wanted: available.max(min_nodes) }
    }

    fn timed_out(&self) -> DrainError {
        let nodes = self.nodes.iter().filter_map(|(name, selected)| match &selected.reported {
            Some(ResumeEvent::Unfit(unfit)) => Some(format!("{name} ({})", unfit.reason())),
            _ => None,
        });
        DrainError::ResumeTimedOut(some_of(self.shortfall.iter().map(ResumeEvent::message).chain(nodes)))
    }
}

impl Selected {
    fn check(&self, node: &Node, drains: &Drains) -> Result<(), Unfit> {
        readiness::check(node, self.lease_renewed, drains.config.max_heartbeat_age.0, drains.view.time_of_day())
    }

    /// Fails only for a missing permission. After any other failure the Lease counts as absent until the next read.
    async fn read_lease(&mut self, node: &str, drains: &Drains) -> Result<()> {
        self.lease_renewed = match drains.api.node_heartbeat(node).await {
            Err(error) if error.is_forbidden() => return Err(error.into()),
            renewed => renewed.unwrap_or_default(),
        };
        self.lease_read = Some(Instant::now());
        Ok(())
    }
}
