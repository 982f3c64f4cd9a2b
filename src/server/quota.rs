//! Counting what is open, and refusing what is past its limit.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use parking_lot::Mutex;

use super::Limits;
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Counter {
    /// By the name of its limit: of all callers, and of one.
    All(&'static str),
    Caller(&'static str, String),
    Mutations,
}

#[derive(Clone)]
pub struct Quotas {
    limits: Limits,
    open: Arc<Mutex<HashMap<Counter, usize>>>,
}

/// Counts until it is dropped.
pub struct Permit {
    counter: Counter,
    open: Arc<Mutex<HashMap<Counter, usize>>>,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self { limits: limits.clone(), open: Arc::default() }
    }

    pub fn stream(&self, caller: &str) -> Result<[Permit; 2]> {
        self.take_share(caller, "open streams", "streams", self.limits.streams, self.limits.streams_per_caller)
    }

    pub fn log_stream(&self, caller: &str) -> Result<[Permit; 2]> {
        self.take_share(caller, "open logs", "log_streams", self.limits.log_streams, self.limits.log_streams_per_caller)
    }

    pub fn search(&self, caller: &str) -> Result<[Permit; 2]> {
        self.take_share(caller, "searches at once", "searches", self.limits.searches, self.limits.searches_per_caller)
    }

    pub fn roll_start(&self, caller: &str) -> Result<[Permit; 2]> {
        let Limits { roll_starts, roll_starts_per_caller, .. } = self.limits;
        self.take_share(caller, "rolls to start at once", "roll_starts", roll_starts, roll_starts_per_caller)
    }

    pub fn diagnosis(&self, caller: &str) -> Result<[Permit; 2]> {
        let Limits { diagnoses, diagnoses_per_caller, .. } = self.limits;
        self.take_share(caller, "diagnoses at once", "diagnoses", diagnoses, diagnoses_per_caller)
    }

    pub fn mutation(&self) -> Result<Permit> {
        self.take(Counter::Mutations, self.limits.concurrent_mutations.get(), || {
            "changes at once (limits.concurrent_mutations)".into()
        })
    }

    fn take_share(
        &self,
        caller: &str,
        what: &str,
        key: &'static str,
        of_all: NonZeroUsize,
        of_caller: NonZeroUsize,
    ) -> Result<[Permit; 2]> {
        let describe = || format!("{what} for each caller (limits.{key}_per_caller)");
        let own = self.take(Counter::Caller(key, caller.into()), of_caller.get(), describe)?;
        Ok([own, self.take(Counter::All(key), of_all.get(), || format!("{what} (limits.{key})"))?])
    }

    fn take(&self, counter: Counter, limit: usize, what: impl FnOnce() -> String) -> Result<Permit> {
        let mut open = self.open.lock();
        let count = open.entry(counter.clone()).or_default();
        if *count >= limit {
            return Err(Error::over_limit(format!("podherd allows {limit} {}", what())));
        }
        *count += 1;
        Ok(Permit { counter, open: self.open.clone() })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut open = self.open.lock();
        match open.get_mut(&self.counter) {
            Some(count @ 2..) => *count -= 1,
            _ => drop(open.remove(&self.counter)),
        }
    }
}
