//! Tasks: which pods are tasks, and what state each is in. No I/O, and time is an argument.
//!
//! - `profile`, `convention` and `roles` say what a pod and each of its containers is.
//! - `evidence` notes what each version of the pod shows, and in which order. `cause` and `stop` find the
//!   outside causes in it, for the whole pod and for one container.
//! - `judge` weighs the evidence, and the `fault` table says whose fault the result is.
//! - `owner` gives a deleted pod its Job's or its Spark application's reason, and `tail` asks for its log.
//! - `advance` turns all that into the next `Task`, and `tracker` does so for a whole cluster.

mod advance;
mod cause;
mod convention;
mod describe;
mod entries;
mod evidence;
mod fault;
pub mod history;
mod job_evidence;
mod judge;
mod mark;
mod observation;
mod owner;
mod profile;
mod progress;
mod reason;
mod retained;
mod roles;
mod rules;
mod siblings;
mod snapshot;
mod stop;
mod tail;
mod template;
mod timers;
mod tracker;
mod verdict;
mod waiting;

pub use self::{
    advance::DueDeletion,
    entries::{Change, Entries},
    evidence::{CLOCK_MARGIN, Evidence},
    fault::FaultRule,
    job_evidence::{Counted, EndingKind, FailedTry, JobEnding, JobEvidence},
    mark::Mark,
    owner::OwnerEnding,
    profile::{Profile, ProfileConfig},
    reason::Reason,
    retained::Retention,
    roles::Roles,
    rules::{Rules, TaskConfig},
    snapshot::{Kind, Snapshot},
    stop::is_about_a_stop,
    tail::{TailRequest, TailTiming},
    timers::{CurrentWatches, JobWatch, Reads, Timers, WakeUp},
    tracker::Tracker,
    verdict::{FinalState, Outcome},
};
