//! What tasks and Jobs have in common. No I/O, and time is an argument.
//!
//! - A `Snapshot` is one version of either kind, and `transitions` extends the history in it.
//! - `Entries` holds the latest version of each, with its evidence, its alarm and its retention.
//! - `workload` names the recurring work that one belongs to, and its `Lineage` says what it is a try of. Both go by
//!   what its scheduler has put on it.
//! - `Timers` collects the deadlines that one look at a task or a Job comes across.

mod body;
mod entries;
mod lineage;
mod retained;
mod schedulers;
mod snapshot;
mod timers;
pub mod transitions;
pub mod workload;

pub use self::{
    entries::{Change, EndTimes, Entries, KeptEvidence},
    lineage::{Lineage, Standing},
    retained::Retention,
    snapshot::{Kind, Snapshot},
    timers::{CurrentWatches, JobWatch, Reads, Timers, Vantage},
};
