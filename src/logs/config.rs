use std::num::{NonZeroU16, NonZeroUsize};

use serde::Deserialize;

use crate::{model::time::Period, store::TailLimits};

/// A tail travels in one message.
const MAX_TAIL_BYTES: usize = 1 << 20;

/// The `logs` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogsConfig {
    pub keep_tail: bool,
    pub tail_lines: NonZeroU16,
    pub tail_bytes: NonZeroUsize,
    /// Of all tails together.
    pub max_bytes: u64,
    pub max_age: Period,
    /// The longest that a verdict waits for its log.
    pub max_delay: Period,
    pub concurrency: NonZeroU16,
}

impl Default for LogsConfig {
    fn default() -> Self {
        Self {
            keep_tail: false,
            tail_lines: const { NonZeroU16::new(200).unwrap() },
            tail_bytes: const { NonZeroUsize::new(16 << 10).unwrap() },
            max_bytes: 64 << 20,
            max_age: Period::secs(7 * 24 * 3600),
            max_delay: Period::secs(1),
            concurrency: const { NonZeroU16::new(32).unwrap() },
        }
    }
}

impl LogsConfig {
    pub fn check(&self) -> Result<(), String> {
        if self.tail_bytes.get() > MAX_TAIL_BYTES {
            return Err(format!("tail_bytes can be at most {MAX_TAIL_BYTES}"));
        }
        if self.keep_tail && self.max_bytes < 2 * self.tail_bytes.get() as u64 {
            return Err("max_bytes must be at least twice tail_bytes, or no tail would stay".into());
        }
        if self.keep_tail && self.max_age.0.is_zero() {
            return Err("max_age is zero, so no tail would stay".into());
        }
        Ok(())
    }

    pub fn limits(&self) -> TailLimits {
        TailLimits { age: self.max_age.0, max_bytes: self.max_bytes }
    }
}
