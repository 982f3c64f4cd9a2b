//! The `podherd.v1` contract: generated messages and stubs, and conversions for them.
//!
//! Each message implements `serde::Serialize`, as proto3 JSON.

pub(crate) mod switches;

use std::time::Duration;

use jiff::Timestamp;

pub use generated::{pod_lifecycle_service_client::PodLifecycleServiceClient as Client, *};

#[allow(clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/podherd.v1.rs"));
}

pub(crate) mod fields;
mod json;

/// The contract with its comments, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

impl TaskState {
    /// The states in which work ends that did not succeed.
    pub(crate) const UNSUCCESSFUL: [Self; 3] = [Self::Failed, Self::Killed, Self::Lost];

    pub fn is_terminal(self) -> bool {
        self == Self::Succeeded || self.is_unsuccessful()
    }

    /// Terminal, and not a success.
    pub fn is_unsuccessful(self) -> bool {
        Self::UNSUCCESSFUL.contains(&self)
    }

    /// Whether a task that ended so counts as a failure. One that was no longer needed does not.
    pub fn is_failure(self, fault: Fault) -> bool {
        self.is_unsuccessful() && fault != Fault::None
    }

    /// Whether a task in this state can still get to `other`.
    pub fn comes_before(self, other: Self) -> bool {
        self.step() < other.step()
    }

    /// The state's place in a task's life, which is independent of its number in the protocol.
    fn step(self) -> u8 {
        match self {
            Self::Unspecified => 0,
            Self::Pending => 1,
            Self::Scheduled => 2,
            Self::Starting => 3,
            Self::Running => 4,
            Self::Terminating => 5,
            Self::Succeeded | Self::Failed | Self::Killed | Self::Lost => 6,
        }
    }

    /// The name without its prefix, such as `RUNNING`.
    pub fn label(self) -> &'static str {
        self.as_str_name().trim_start_matches("TASK_STATE_")
    }
}

impl Fault {
    /// The faults with which an unsuccessful ending counts as a failure.
    pub(crate) const OF_FAILURES: [Self; 3] = [Self::User, Self::Infrastructure, Self::Unknown];

    /// The name without its prefix, such as `USER`.
    pub fn label(self) -> &'static str {
        self.as_str_name().trim_start_matches("FAULT_")
    }
}

impl ContainerState {
    /// The name without its prefix, such as `WAITING`.
    pub fn label(self) -> &'static str {
        self.as_str_name().trim_start_matches("CONTAINER_STATE_")
    }
}

/// Times before 1970 become 1970: Kubernetes has none, and protobuf has no negative nanoseconds.
pub fn timestamp(time: Timestamp) -> prost_types::Timestamp {
    let time = time.max(Timestamp::UNIX_EPOCH);
    prost_types::Timestamp { seconds: time.as_second(), nanos: time.subsec_nanosecond() }
}

pub fn from_timestamp(time: prost_types::Timestamp) -> Option<Timestamp> {
    Timestamp::new(time.seconds, time.nanos).ok()
}

pub fn duration(duration: Duration) -> prost_types::Duration {
    duration.try_into().unwrap_or(prost_types::Duration { seconds: i64::MAX, nanos: 0 })
}

/// A count as the messages have it.
pub(crate) fn count(items: usize) -> i32 {
    items.try_into().unwrap_or(i32::MAX)
}
