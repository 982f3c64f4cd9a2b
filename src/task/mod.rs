//! Tasks: which pods are tasks, and what state each is in. No I/O, and time is an argument.
//!
//! - `profile` and `roles` say what a pod and each of its containers is.
//! - `evidence` notes what each version of the pod shows, and in which order. `cause` and `seen_exit` find the
//!   outside causes in it, for the whole pod and for one container.
//! - `judge` weighs the evidence, and the `fault` table says whose fault the result is, also by `node_evidence`.
//! - `owner` gives a deleted pod its owner's reason, with `kueue` and `kubeflow`, and `tail` asks for its log.
//! - `waiting`, `restart` and `stuck` say what holds up a task that has no verdict yet, and `deadline` puts that in
//!   the verdict of one that runs out of time.
//! - `notice` says that its node is going away, by a taint, a drain or a `hold` on evictions.
//! - `advance` turns all that into the next `Task`, and `tracker` does so for a whole cluster.

mod advance;
mod by_owner;
mod cause;
mod deadline;
mod evidence;
mod fault;
mod hold;
mod judge;
mod kubeflow;
mod kueue;
mod memory;
mod node_evidence;
mod notice;
mod observation;
mod owner;
mod profile;
mod restart;
mod roles;
mod rules;
mod seen_exit;
mod stuck;
mod tail;
mod template;
mod tracker;
mod verdict;
mod waiting;

pub use self::{
    advance::DueDeletion,
    cause::{CLOCK_MARGIN, Mark},
    evidence::{TailTiming, TaskEvidence},
    fault::FaultRule,
    hold::Hold,
    kueue::KueueStop,
    observation::OwnerEnding,
    profile::{Profile, ProfileConfig},
    roles::Roles,
    rules::{Rules, TaskConfig},
    seen_exit::is_about_a_stop,
    tail::TailRequest,
    tracker::TaskTracker,
    verdict::{FinalState, Outcome, Reason},
    waiting::Waiting,
};
