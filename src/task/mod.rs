//! Tasks: which pods are tasks, and what state each is in. No I/O, and time is an argument.
//!
//! - `profile`, `convention` and `roles` say what a pod and each of its containers is.
//! - `evidence` notes what each version of the pod shows, and in which order. `cause` and `stop` find the
//!   outside causes in it, for the whole pod and for one container.
//! - `judge` weighs the evidence, and the `fault` table says whose fault the result is.
//! - `advance` turns all that into the next `Task`, and `tracker` does so for a whole cluster.

mod advance;
mod cause;
mod convention;
mod describe;
mod evidence;
mod fault;
mod history;
mod judge;
mod mark;
mod observation;
mod profile;
mod progress;
mod reason;
mod retained;
mod roles;
mod rules;
mod snapshot;
mod stop;
mod template;
mod timers;
mod tracker;
mod verdict;
mod waiting;

#[doc(hidden)]
pub use self::advance::DueDeletion as Chore;
pub use self::{
    advance::DueDeletion,
    evidence::Evidence,
    fault::FaultRule,
    mark::Mark,
    profile::{Profile, ProfileConfig},
    reason::Reason,
    retained::Retention,
    roles::Roles,
    rules::{Rules, TaskConfig},
    snapshot::Snapshot,
    stop::is_about_a_stop,
    timers::CurrentWatches,
    tracker::{Change, Tracker},
};
