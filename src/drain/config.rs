//! The `drain` section of the configuration.

use std::{num::NonZeroUsize, time::Duration};

use serde::Deserialize;

use crate::model::{Interval, Text, check_label_key, check_label_value, time::Period};

#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct DrainConfig {
    pub label: Option<Label>,
    pub max_concurrent: NonZeroUsize,
    pub parallel_evictions: NonZeroUsize,
    pub retry_interval: Interval,
    pub termination_headroom: Period,
    pub max_heartbeat_age: Interval,
    pub max_roll_nodes: NonZeroUsize,
    pub roll_retention: Period,
}

impl Default for DrainConfig {
    fn default() -> Self {
        Self {
            label: Some(Label { key: "lifecycle-status".into(), value: "draining".into() }),
            max_concurrent: const { NonZeroUsize::new(50).unwrap() },
            parallel_evictions: const { NonZeroUsize::new(32).unwrap() },
            retry_interval: Interval(Duration::from_secs(30)),
            termination_headroom: Period::secs(30),
            max_heartbeat_age: Interval(Duration::from_secs(40)),
            max_roll_nodes: const { NonZeroUsize::new(1000).unwrap() },
            roll_retention: Period::secs(600),
        }
    }
}

/// Written `key=value`.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Label {
    pub key: Text,
    pub value: Text,
}

impl TryFrom<String> for Label {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (key, value) = text.split_once('=').ok_or("a label is written key=value, or null for none")?;
        check_label_key(key).and(check_label_value(value)).map(|()| Self { key: key.into(), value: value.into() })
    }
}
