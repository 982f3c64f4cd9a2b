//! The steps of a resumption, as callers are told of them.

use jiff::Timestamp;

use crate::{drain::Unfit, model::Text};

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
            Self::CordonedByOther => "someone else has cordoned it; lift_other_cordons would lift that".into(),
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
