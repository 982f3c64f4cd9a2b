//! Counting what is open, and refusing what is past its limit. Each caller has a share of each limit.

use std::{collections::HashMap, num::NonZeroUsize, sync::Arc};

use parking_lot::Mutex;

use super::Limits;
use crate::error::{Error, Result};

const FEW_CONNECTIONS: usize = 4;

/// The user's name, or without authentication the caller's IP address.
pub type Caller = Arc<str>;

/// A limit's key, and the caller. `None` stands for all callers.
type Counter = (&'static str, Option<Caller>);

#[derive(Clone)]
pub struct Quotas {
    limits: Arc<Limits>,
    used: Arc<Mutex<HashMap<Counter, usize>>>,
}

/// Counts until it is dropped.
pub struct Permit {
    quotas: Quotas,
    key: &'static str,
    caller: Caller,
    amount: usize,
}

/// One limit, by its key under `limits`.
struct Limit {
    key: &'static str,
    what: &'static str,
    of_all: NonZeroUsize,
    of_caller: NonZeroUsize,
}

impl Quotas {
    pub fn new(limits: &Limits) -> Self {
        Self { limits: Arc::new(limits.clone()), used: Arc::default() }
    }

    /// The last quarter is kept for addresses that have few, so that several that have many can't shut out a probe.
    pub fn connection(&self, address: &Caller) -> Result<Permit> {
        const KEY: &str = "connections";
        let Limits { connections: mut of_all, connections_per_caller: of_caller, .. } = *self.limits;
        let mut what = "connections";
        if self.used.lock().get(&(KEY, Some(address.clone()))).is_some_and(|held| *held >= FEW_CONNECTIONS) {
            of_all = NonZeroUsize::new(of_all.get() - of_all.get() / 4).unwrap_or(of_all);
            what = "connections before it keeps the rest for addresses that have few";
        }
        self.take(address, 1, Limit { key: KEY, what, of_all, of_caller })
    }

    pub fn stream(&self, caller: &Caller) -> Result<Permit> {
        let Limits { streams: of_all, streams_per_caller: of_caller, .. } = *self.limits;
        self.take(caller, 1, Limit { key: "streams", what: "open streams", of_all, of_caller })
    }

    pub fn log_stream(&self, caller: &Caller) -> Result<Permit> {
        let Limits { log_streams: of_all, log_streams_per_caller: of_caller, .. } = *self.limits;
        self.take(caller, 1, Limit { key: "log_streams", what: "open logs", of_all, of_caller })
    }

    pub fn search(&self, caller: &Caller) -> Result<Permit> {
        let Limits { searches: of_all, searches_per_caller: of_caller, .. } = *self.limits;
        self.take(caller, 1, Limit { key: "searches", what: "searches at once", of_all, of_caller })
    }

    pub fn roll_start(&self, caller: &Caller) -> Result<Permit> {
        let Limits { roll_starts: of_all, roll_starts_per_caller: of_caller, .. } = *self.limits;
        self.take(caller, 1, Limit { key: "roll_starts", what: "rolls to start at once", of_all, of_caller })
    }

    pub fn diagnosis(&self, caller: &Caller) -> Result<Permit> {
        let Limits { diagnoses: of_all, diagnoses_per_caller: of_caller, .. } = *self.limits;
        self.take(caller, 1, Limit { key: "diagnoses", what: "diagnoses at once", of_all, of_caller })
    }

    pub fn mutation(&self, caller: &Caller) -> Result<Permit> {
        let (of_all, of_caller) = (self.limits.concurrent_mutations, self.limits.mutations_of_one_caller());
        self.take(caller, 1, Limit { key: "concurrent_mutations", what: "changes at once", of_all, of_caller })
    }

    pub fn unauthenticated_call(&self, address: &Caller) -> Result<Permit> {
        let Limits { unauthenticated_calls: of_all, unauthenticated_calls_per_caller: of_caller, .. } = *self.limits;
        self.take(address, 1, Limit { key: "unauthenticated_calls", what: "half-sent requests", of_all, of_caller })
    }

    pub fn memory(&self, caller: &Caller, bytes: usize) -> Result<Permit> {
        let Limits { call_bytes, call_bytes_per_caller, request_bytes, .. } = *self.limits;
        // A request of the largest size has to fit.
        let least = request_bytes.saturating_mul(const { NonZeroUsize::new(4).unwrap() });
        let (of_all, of_caller) = (call_bytes.max(least), call_bytes_per_caller.max(least));
        self.take(caller, bytes, Limit { key: "call_bytes", what: "bytes of memory for open calls", of_all, of_caller })
    }

    fn take(&self, caller: &Caller, amount: usize, Limit { key, what, of_all, of_caller }: Limit) -> Result<Permit> {
        let mut used = self.used.lock();
        let is_past =
            |whose, limit: NonZeroUsize| used.get(&(key, whose)).unwrap_or(&0).saturating_add(amount) > limit.get();
        if is_past(Some(caller.clone()), of_caller) {
            return Err(Error::over_limit(format!(
                "podherd allows {of_caller} {what} for each caller (limits.{key}_per_caller)"
            )));
        }
        if is_past(None, of_all) {
            return Err(Error::over_limit(format!("podherd allows {of_all} {what} (limits.{key})")));
        }
        for whose in [Some(caller.clone()), None] {
            *used.entry((key, whose)).or_default() += amount;
        }
        Ok(Permit { quotas: self.clone(), key, caller: caller.clone(), amount })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut used = self.quotas.used.lock();
        for counter in [(self.key, Some(self.caller.clone())), (self.key, None)] {
            match used.get_mut(&counter) {
                Some(amount) if *amount > self.amount => *amount -= self.amount,
                _ => drop(used.remove(&counter)),
            }
        }
    }
}
