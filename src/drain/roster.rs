//! Noticing drains in the node cache, whoever began them, and keeping a session for each.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use backon::{ExponentialBuilder, Retryable};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use super::{
    Drains,
    record::{Record, State},
    session::Session,
    story::Story,
};
use crate::{
    cluster::Severity,
    herd::Changed,
    model::{Node, Text, Uid},
};

/// Names one drain.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Key {
    pub node: Text,
    pub node_uid: Uid,
    pub id: Text,
}

impl Key {
    pub fn of(node: &Node, record: &Record) -> Self {
        Self { node: node.meta.name.clone(), node_uid: node.meta.uid.clone(), id: record.id.clone() }
    }

    /// Each drain has its own, so that a new one never waits for the last one's to expire.
    pub fn lease(&self) -> String {
        format!("podherd-drain-{}-{}", self.node_uid, self.id)
    }
}

/// When each unfinished drain began, by node. Every replica derives the same order from it.
#[derive(Default)]
pub struct Queue(HashMap<Text, Timestamp>);

impl Queue {
    pub fn is_behind(&self, node: &Text, started: Timestamp, limit: usize) -> bool {
        self.0.iter().filter(|(other, at)| *other != node && (**at, *other) < (started, node)).count() >= limit
    }
}

#[derive(Default)]
pub struct Roster {
    /// A story lives while its session or a caller does.
    stories: Mutex<HashMap<Key, Weak<Story>>>,
    queue: watch::Sender<Queue>,
}

impl Roster {
    pub fn queue(&self) -> watch::Receiver<Queue> {
        self.queue.subscribe()
    }

    pub fn story(&self, key: &Key) -> Arc<Story> {
        let mut stories = self.stories.lock();
        stories.get(key).and_then(Weak::upgrade).unwrap_or_else(|| {
            let story = Arc::default();
            stories.retain(|_, story| story.strong_count() > 0);
            stories.insert(key.clone(), Arc::downgrade(&story));
            story
        })
    }
}

impl Drains {
    pub(super) async fn supervise(self: Arc<Self>) {
        self.herd.until_live().await;
        let (mut changes, mut changed) = (self.herd.node_changes(), Changed::Anything);
        loop {
            let names = match changed {
                Changed::Node(node) => vec![node.meta.name.clone()],
                Changed::Anything => {
                    let mut names = Vec::from_iter(self.roster.queue.borrow().0.keys().cloned());
                    let cache = self.herd.cache();
                    names.extend(cache.nodes.iter().filter(|it| Record::is_on(it)).map(|it| it.meta.name.clone()));
                    names
                }
                _ => Vec::new(),
            };
            // The whole queue is known before any drain asks for its place in it.
            let nodes = Vec::from_iter(names.iter().filter_map(|name| self.enqueue(name)));
            nodes.iter().for_each(|node| self.attend(node));
            changed = changes.next().await;
        }
    }

    /// Brings the node's place in the queue up to date with the cache, and returns the node if it has a record.
    pub(super) fn enqueue(&self, name: &str) -> Option<Arc<Node>> {
        let mut node = None;
        self.roster.queue.send_if_modified(|queue| {
            node = self.herd.cache().node(name).filter(|node| Record::is_on(node)).cloned();
            let record = node.as_ref().and_then(|node| Record::in_force(node, Timestamp::now()));
            match record.filter(|record| record.state == State::Draining) {
                Some(record) => queue.0.insert(name.into(), record.started) != Some(record.started),
                None => queue.0.remove(name).is_some(),
            }
        });
        node
    }

    fn attend(self: &Arc<Self>, node: &Arc<Node>) {
        match Record::read(node, Timestamp::now()) {
            Ok(Some(record)) if !node.unschedulable && !self.herd.options.read_only => {
                self.herd.lifecycle.spawn(self.clone().clear_after_uncordon(Key::of(node, &record)));
            }
            Ok(Some(record)) if node.unschedulable && record.state == State::Draining => {
                self.follow(Key::of(node, &record));
            }
            Ok(_) => {}
            Err(error) => {
                let (cluster, node) = (self.herd.name(), &*node.meta.name);
                tracing::warn!(cluster, node, error = error.to_string(), "ignoring a node's drain");
            }
        }
    }

    /// The drain's story, with a session to tell it.
    pub(super) fn follow(self: &Arc<Self>, key: Key) -> Arc<Story> {
        let story = self.roster.story(&key);
        if story.claim() {
            self.herd.lifecycle.spawn_graceful(Session::new(self.clone(), key, story.clone()).run());
        }
        story
    }

    /// Left there, the record would bring the drain back with the node's next cordon.
    async fn clear_after_uncordon(self: Arc<Self>, key: Key) {
        let clear = || {
            self.edit_node(&key.node, |node| {
                let record = Record::read(node, Timestamp::now()).ok().flatten().filter(|record| record.id == key.id);
                let was_draining = record.as_ref().is_some_and(|record| record.state == State::Draining);
                Ok((record.map(|record| Record::erasure(node, Some(&record))), was_draining))
            })
        };
        let may_pass = |error: &crate::error::Error| error.code != tonic::Code::NotFound;
        match clear.retry(ExponentialBuilder::new().with_max_times(8)).when(may_pass).await {
            Ok((node, true)) => self.announce(&node, Severity::Normal, "DrainCancelled", "the node was uncordoned"),
            Err(error) if may_pass(&error) => {
                let (cluster, node) = (self.herd.name(), &*key.node);
                tracing::warn!(cluster, node, error = error.to_string(), "cannot clear an uncordoned node's drain");
            }
            _ => {}
        }
    }
}
