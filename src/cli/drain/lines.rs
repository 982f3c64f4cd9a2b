//! Progress, as a person reads it.

use std::time::Duration;

use indicatif::{ProgressBar, ProgressStyle};

use super::flag_names::name_flags;
use crate::{
    api::DrainStep,
    cli::output::{self, Output, printable},
};

/// A status line under the steps. It shows on a terminal only, and is cleared when dropped.
pub fn spinner(output: Output) -> ProgressBar {
    if output.is_json() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
    let spinner = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}

pub fn step_line(time: Option<prost_types::Timestamp>, kind: &str, subject: &str, message: &str) -> String {
    let separator = if subject.is_empty() { "" } else { ": " };
    format!(
        "{}  {kind:<10}  {}{separator}{}\n",
        output::time(time),
        printable(subject),
        printable(&name_flags(message))
    )
}

pub fn pod(namespace: &str, name: &str) -> String {
    if name.is_empty() { String::new() } else { format!("{namespace}/{name}") }
}

pub fn step_name(step: DrainStep) -> &'static str {
    step.as_str_name().trim_start_matches("DRAIN_STEP_")
}
