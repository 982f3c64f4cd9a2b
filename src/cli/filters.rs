//! The filters that `podherd get` and `podherd report` share.

use jiff::Timestamp;

use crate::{
    api::{self, Fault, ListTasksRequest, TaskState},
    model::time::{self, parse_duration},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Filters")]
pub struct Filters {
    /// A label selector, such as app=etl
    #[arg(short = 'l', long)]
    pub selector: Option<String>,
    /// Only these states, such as failed,killed,lost
    #[arg(long = "state", value_name = "STATE", value_delimiter = ',', value_parser = parse_state)]
    pub states: Vec<TaskState>,
    /// Only these reasons, such as OOMKilled
    #[arg(long = "reason", value_name = "REASON", value_delimiter = ',')]
    pub reasons: Vec<String>,
    /// Only these faults: user, infrastructure, unknown, none
    #[arg(long = "fault", value_name = "FAULT", value_delimiter = ',', value_parser = parse_fault)]
    pub faults: Vec<Fault>,
    /// Only tasks on these nodes
    #[arg(long = "node", value_name = "NAME", value_delimiter = ',')]
    pub nodes: Vec<String>,
    /// Only what is stuck
    #[arg(long, conflicts_with_all = ["since", "until"])]
    pub stuck: bool,
    /// Only what ended since then, as 12h or 2026-01-31T18:00Z; this reaches into the history
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub since: Option<Timestamp>,
    /// Only what ended before then
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pub until: Option<Timestamp>,
}

impl Filters {
    pub fn are_given(&self) -> bool {
        let has_list =
            !(self.states.is_empty() && self.reasons.is_empty() && self.faults.is_empty() && self.nodes.is_empty());
        has_list || self.selector.is_some() || self.stuck || self.has_period()
    }

    pub fn has_period(&self) -> bool {
        self.since.is_some() || self.until.is_some()
    }

    pub fn request(&self, cluster: &str, namespace: Option<&String>, profile: Option<&String>) -> ListTasksRequest {
        ListTasksRequest {
            cluster: cluster.into(),
            namespaces: Vec::from_iter(namespace.cloned()),
            profiles: Vec::from_iter(profile.cloned()),
            label_selector: self.selector.clone().unwrap_or_default(),
            states: self.states.iter().map(|state| (*state).into()).collect(),
            reasons: self.reasons.clone(),
            faults: self.faults.iter().map(|fault| (*fault).into()).collect(),
            nodes: self.nodes.clone(),
            stuck: self.stuck.then_some(true),
            ended_after: self.since.map(api::timestamp),
            ended_before: self.until.map(api::timestamp),
            ..ListTasksRequest::default()
        }
    }
}

fn parse_state(text: &str) -> Result<TaskState, String> {
    let state = TaskState::from_str_name(&format!("TASK_STATE_{}", text.trim().to_uppercase()));
    state.filter(|state| *state != TaskState::Unspecified).ok_or_else(|| {
        "the states are pending, scheduled, starting, running, terminating, succeeded, failed, killed and lost".into()
    })
}

fn parse_fault(text: &str) -> Result<Fault, String> {
    let fault = Fault::from_str_name(&format!("FAULT_{}", text.trim().to_uppercase()));
    fault
        .filter(|fault| *fault != Fault::Unspecified)
        .ok_or_else(|| "the faults are user, infrastructure, unknown and none".into())
}

/// A time with its offset from UTC, or a duration before now.
fn parse_time(text: &str) -> Result<Timestamp, String> {
    let ago = || parse_duration(text).map(|duration| time::before(Timestamp::now(), duration));
    text.parse()
        .or_else(|_| ago())
        .map_err(|_| "give a duration such as 12h or 7d, or a time such as 2026-01-31T18:00Z".into())
}
