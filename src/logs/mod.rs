//! Logs: serving a task's, and keeping the last lines of one that did not succeed. docs/history.md describes both.
//!
//! A log can hold secrets. Its bytes go to the caller or into the store of tails, and nowhere else.

mod keeper;
mod last_lines;
mod reader;

pub use self::{
    keeper::{LogsConfig, PendingTails, TailKeeper},
    reader::{LogPiece, LogReader, LogRequest},
};
