//! What podherd does for tasks besides judging them. Each feature takes only the handles that it needs.

mod cleanup;
mod jobs;
mod kill;
mod logs;
mod lookup;
mod missing;
mod search;

pub use self::{
    cleanup::Cleanup,
    jobs::{JobQuery, Jobs},
    kill::Killer,
    logs::{LogPiece, LogReader, LogRequest, LogsConfig, PendingTails, TailKeeper},
    lookup::Lookup,
    missing::MissingKeys,
    search::Searcher,
};
