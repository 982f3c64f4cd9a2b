//! How much a caller can ask of podherd.

use std::num::{NonZeroU32, NonZeroUsize};

use serde::{Deserialize, Serialize};

/// The `limits` section of the configuration.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Limits {
    pub request_bytes: NonZeroUsize,
    pub selector_bytes: NonZeroUsize,
    /// Items in each of a request's lists, such as `expected_keys`.
    pub list_items: NonZeroUsize,
    /// Open connections to each port. Nobody is authenticated yet, so a caller is an IP address here.
    pub connections: NonZeroUsize,
    pub connections_per_caller: NonZeroUsize,
    pub streams: NonZeroUsize,
    pub streams_per_caller: NonZeroUsize,
    /// Open `GetTaskLogs` streams, each of which can hold a connection to the API server.
    pub log_streams: NonZeroUsize,
    pub log_streams_per_caller: NonZeroUsize,
    /// Searches that run or wait their turn.
    pub searches: NonZeroUsize,
    pub searches_per_caller: NonZeroUsize,
    /// `DrainNodes` calls that are reading or claiming their nodes. Following a roll counts as a stream.
    pub roll_starts: NonZeroUsize,
    pub roll_starts_per_caller: NonZeroUsize,
    /// `Diagnose` calls, each of which can make a few hundred requests to the API server.
    pub diagnoses: NonZeroUsize,
    pub diagnoses_per_caller: NonZeroUsize,
    pub concurrent_mutations: NonZeroUsize,
    /// Half of `concurrent_mutations` if unset.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub concurrent_mutations_per_caller: Option<NonZeroUsize>,
    /// The memory for the requests of open calls and streams, and for answers that have yet to be read.
    pub call_bytes: NonZeroUsize,
    pub call_bytes_per_caller: NonZeroUsize,
    /// With several clusters: calls whose cluster's name is awaited, so that their caller can be authenticated.
    pub unauthenticated_calls: NonZeroUsize,
    pub unauthenticated_calls_per_caller: NonZeroUsize,
    pub api_requests_per_second: NonZeroU32,
    /// The size of each cluster's log of changes, and so how far a subscriber can fall behind.
    pub log_bytes: NonZeroUsize,
}

const fn size(value: usize) -> NonZeroUsize {
    NonZeroUsize::new(value).expect("a default limit is above zero")
}

impl Limits {
    pub fn mutations_of_one_caller(&self) -> NonZeroUsize {
        self.concurrent_mutations_per_caller.unwrap_or(size(self.concurrent_mutations.get().div_ceil(2)))
    }
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            request_bytes: size(8 << 20),
            selector_bytes: size(8 << 10),
            list_items: size(50_000),
            connections: size(20_000),
            connections_per_caller: size(5_000),
            streams: size(10_000),
            streams_per_caller: size(2_000),
            log_streams: size(500),
            log_streams_per_caller: size(100),
            searches: size(64),
            searches_per_caller: size(8),
            roll_starts: size(32),
            roll_starts_per_caller: size(8),
            diagnoses: size(8),
            diagnoses_per_caller: size(2),
            concurrent_mutations: size(512),
            concurrent_mutations_per_caller: None,
            call_bytes: size(256 << 20),
            call_bytes_per_caller: size(64 << 20),
            unauthenticated_calls: size(4096),
            unauthenticated_calls_per_caller: size(1024),
            api_requests_per_second: const { NonZeroU32::new(500).unwrap() },
            log_bytes: size(8 << 20),
        }
    }
}
