//! Whether a node can take work. No I/O, and time is an argument.

use std::time::Duration;

use jiff::Timestamp;

use crate::model::{Node, time};

/// The conditions that a healthy node does not have.
const TROUBLES: [&str; 4] = ["MemoryPressure", "DiskPressure", "PIDPressure", "NetworkUnavailable"];

/// What keeps a node from taking work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    NotReady,
    Unreachable,
    /// It has this condition, such as `DiskPressure`.
    Condition(&'static str),
    /// Its kubelet has been silent for longer than this.
    StaleHeartbeat(Duration),
}

impl Unfit {
    pub fn reason(self) -> &'static str {
        match self {
            Self::NotReady | Self::Unreachable => "NotReady",
            Self::Condition(condition) => condition,
            Self::StaleHeartbeat(_) => "StaleHeartbeat",
        }
    }

    pub fn message(self) -> String {
        match self {
            Self::NotReady => "it is not Ready".into(),
            Self::Unreachable => "it is unreachable".into(),
            Self::Condition(condition) => format!("it has the condition {condition}"),
            Self::StaleHeartbeat(age) => format!("its kubelet has not been heard from for {}", time::friendly(age)),
        }
    }
}

/// Checks the heartbeat as well as the conditions, since a machine that is off stays Ready for most of a minute.
pub fn check(node: &Node, lease_renewed: Option<Timestamp>, max_age: Duration, now: Timestamp) -> Result<(), Unfit> {
    check_conditions(node)?;
    match node.condition("Ready").and_then(|ready| ready.heartbeat).max(lease_renewed) {
        Some(beat) if now <= time::after(beat, max_age) => Ok(()),
        _ => Err(Unfit::StaleHeartbeat(max_age)),
    }
}

pub fn check_conditions(node: &Node) -> Result<(), Unfit> {
    if node.condition("Ready").is_none_or(|ready| ready.status != Some(true)) {
        return Err(if node.is_unreachable() { Unfit::Unreachable } else { Unfit::NotReady });
    }
    match TROUBLES.into_iter().find(|trouble| node.condition(trouble).is_some_and(|it| it.status == Some(true))) {
        Some(trouble) => Err(Unfit::Condition(trouble)),
        None => Ok(()),
    }
}
