//! Hints that something has changed, for work that follows the cache or the feed.

use std::sync::Arc;

use tokio::sync::broadcast;

use crate::{
    model::{Budget, Node, Pod},
    work::Snapshot,
};

/// How many hints a reader can fall behind before it gets `Changed::Anything` in their place.
const CAPACITY: usize = 1024;

/// A hint that the cache or the feed is worth another look. Read the truth there.
#[derive(Clone, Debug)]
pub enum Changed {
    /// Added, changed or gone.
    Pod(Arc<Pod>),
    Node(Arc<Node>),
    Budget(Arc<Budget>),
    /// Published in the feed. A verdict follows its pod's change once it is on disk.
    Task(Arc<Snapshot>),
    /// Hints were dropped, so anything may have changed.
    Anything,
}

pub struct Changes(broadcast::Receiver<Changed>);

impl Changes {
    pub async fn next(&mut self) -> Changed {
        match self.0.recv().await {
            Ok(changed) => changed,
            Err(broadcast::error::RecvError::Lagged(_)) => {
                self.0 = self.0.resubscribe();
                Changed::Anything
            }
            Err(broadcast::error::RecvError::Closed) => std::future::pending().await,
        }
    }
}

pub(super) struct Hints {
    all: broadcast::Sender<Changed>,
    nodes: broadcast::Sender<Changed>,
}

impl Hints {
    pub fn new() -> Self {
        Self { all: broadcast::Sender::new(CAPACITY), nodes: broadcast::Sender::new(CAPACITY) }
    }

    pub fn subscribe(&self) -> Changes {
        Changes(self.all.subscribe())
    }

    pub fn subscribe_to_nodes(&self) -> Changes {
        Changes(self.nodes.subscribe())
    }

    /// Sends the hint to whoever listens. It is no error if nobody does.
    pub fn send(&self, changed: Changed) {
        if let Changed::Node(_) = changed {
            let _ = self.nodes.send(changed.clone());
        }
        let _ = self.all.send(changed);
    }
}
