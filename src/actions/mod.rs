//! What podherd does for tasks besides judging them. Each feature takes only the handles that it needs.

mod cleanup;
mod kill;
mod lookup;
mod missing;

pub use self::{cleanup::Cleanup, kill::Killer, lookup::Lookup, missing::MissingKeys};
