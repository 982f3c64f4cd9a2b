//! The `podherd.v1` contract: generated messages and stubs, and conversions for them.

use std::time::Duration;

use jiff::Timestamp;

pub use generated::{pod_lifecycle_service_client::PodLifecycleServiceClient as Client, *};
pub use service::pod_lifecycle_service_server::{PodLifecycleService, PodLifecycleServiceServer};

#[allow(clippy::all)]
mod generated {
    include!(concat!(env!("OUT_DIR"), "/podherd.v1.rs"));
}

#[allow(clippy::all)]
mod service {
    include!(concat!(env!("OUT_DIR"), "/server/podherd.v1.rs"));
}

/// The contract with its comments, for reflection and proto3 JSON.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

impl TaskState {
    pub fn is_terminal(self) -> bool {
        self >= Self::Succeeded
    }

    /// The name without its prefix, such as `RUNNING`.
    pub fn label(self) -> &'static str {
        self.as_str_name().trim_start_matches("TASK_STATE_")
    }
}

impl Fault {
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

/// Reads a request's duration field.
pub fn from_duration(
    field: &'static str,
    duration: Option<prost_types::Duration>,
) -> crate::error::Result<Option<Duration>> {
    // Protobuf's own range, which also keeps every sum with the present from overflowing.
    const MAX_SECONDS: i64 = 315_576_000_000;
    let read = |duration: prost_types::Duration| {
        let in_range = (0..=MAX_SECONDS).contains(&duration.seconds) && (0..1_000_000_000).contains(&duration.nanos);
        let converted = Duration::try_from(duration).ok().filter(|_| in_range);
        converted.ok_or_else(|| crate::error::Error::invalid(field, "a duration must be between zero and 10,000 years"))
    };
    duration.map(read).transpose()
}

impl From<&crate::model::Event> for PodEvent {
    fn from(event: &crate::model::Event) -> Self {
        Self {
            reason: event.reason.to_string(),
            message: event.message.to_string(),
            count: event.count,
            first_time: event.first_time.map(timestamp),
            last_time: event.last_time.map(timestamp),
        }
    }
}
