//! Counting what is open, and refusing what is past its limit.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;

use super::Limits;
use crate::error::{Error, Result};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Counter {
    Streams,
    StreamsOf(String),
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
        let own = self.take(
            Counter::StreamsOf(caller.into()),
            self.limits.streams_per_caller.get(),
            "open streams for each caller (limits.streams_per_caller)",
        )?;
        Ok([own, self.take(Counter::Streams, self.limits.streams.get(), "open streams (limits.streams)")?])
    }

    pub fn mutation(&self) -> Result<Permit> {
        self.take(
            Counter::Mutations,
            self.limits.concurrent_mutations.get(),
            "changes at once (limits.concurrent_mutations)",
        )
    }

    fn take(&self, counter: Counter, limit: usize, what: &str) -> Result<Permit> {
        let mut open = self.open.lock();
        let count = open.entry(counter.clone()).or_default();
        if *count >= limit {
            return Err(Error::over_limit(format!("podherd allows {limit} {what}")));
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
