//! Tasks: which pods are tasks, and what state each is in. No I/O, and time is an argument.
//!
//! `evidence` notes what each pod version shows and in which order, `verdict` weighs it,
//! `advance` turns both into the next `Task`, and `tracker` does that for a whole cluster.

mod advance;
mod cause;
mod evidence;
mod history;
mod holdup;
mod mark;
mod placement;
mod profile;
mod roles;
mod rules;
mod snapshot;
mod template;
mod tracker;
mod verdict;

pub use self::{
    advance::Chore,
    evidence::Evidence,
    mark::Mark,
    profile::{Profile, ProfileConfig},
    roles::Roles,
    rules::{Rules, TaskConfig},
    snapshot::Snapshot,
    tracker::{Change, Tracker},
};
