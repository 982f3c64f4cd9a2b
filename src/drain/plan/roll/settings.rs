//! How a roll goes about its nodes.

use std::{num::NonZeroUsize, str::FromStr};

use serde::{Deserialize, Serialize};

use crate::{
    drain::plan::options::{OptionChanges, Options},
    model::Text,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Settings {
    pub max_unavailable: NonZeroUsize,
    /// Empty where the nodes are one group.
    pub by_label: Text,
    pub wait_for_resume: bool,
    /// A node's turn ends only with a `ResumeNodes` for it.
    #[serde(default)]
    pub require_resume: bool,
    /// For each node's drain.
    pub options: Options,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            max_unavailable: NonZeroUsize::MIN,
            by_label: Text::default(),
            wait_for_resume: false,
            require_resume: false,
            options: Options::default(),
        }
    }
}

/// The settings that one call sets. The others stay as they are.
#[derive(Clone, Debug, Default)]
pub struct SettingChanges {
    pub max_unavailable: Option<MaxUnavailable>,
    pub by_label: Option<Text>,
    pub wait_for_resume: Option<bool>,
    pub require_resume: Option<bool>,
    pub options: OptionChanges,
}

/// Written `2` or `25%`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaxUnavailable {
    Count(NonZeroUsize),
    Percent(usize),
}

impl Settings {
    /// `size` is the number of nodes that the roll began with.
    pub fn updated(&self, changes: &SettingChanges, size: usize) -> Self {
        Self {
            max_unavailable: changes.max_unavailable.map_or(self.max_unavailable, |limit| limit.of(size)),
            by_label: changes.by_label.as_ref().unwrap_or(&self.by_label).clone(),
            wait_for_resume: changes.wait_for_resume.unwrap_or(self.wait_for_resume),
            require_resume: changes.require_resume.unwrap_or(self.require_resume),
            options: self.options.updated(&changes.options),
        }
    }

    /// Such as `at most 2 unavailable, each drained with the default options`.
    pub fn describe(&self) -> String {
        let groups =
            if self.by_label.is_empty() { String::new() } else { format!("one {} at a time, ", self.by_label) };
        format!("at most {} unavailable, {groups}each drained with {}", self.max_unavailable, self.options.describe())
    }
}

impl MaxUnavailable {
    /// Rounds a share down, so that it is never passed, but not to zero, with which nothing could be done.
    fn of(self, size: usize) -> NonZeroUsize {
        match self {
            Self::Count(count) => count,
            Self::Percent(percent) => {
                NonZeroUsize::new(size.saturating_mul(percent) / 100).unwrap_or(NonZeroUsize::MIN)
            }
        }
    }
}

impl FromStr for MaxUnavailable {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parsed = match text.strip_suffix('%') {
            Some(number) => number.parse().ok().filter(|percent| (1..=100).contains(percent)).map(Self::Percent),
            None => text.parse().ok().map(Self::Count),
        };
        parsed.ok_or("it must be a count of 1 or more, or a share from 1% to 100%")
    }
}
