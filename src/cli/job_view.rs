//! A Job, laid out for a person.

use jiff::Timestamp;

use super::{
    output::{printable, table},
    task_view::{self, age, fault_cell, fault_note, history_table, run_time, state_cell},
};
use crate::api::{Job, Task};

pub const COLUMNS: [&str; 12] =
    ["NAMESPACE", "JOB", "STATE", "REASON", "EXIT", "FAULT", "PODS", "AGE", "RAN", "CRONJOB", "UID", "MESSAGE"];
pub const NARROW_COLUMNS: usize = 8;

pub fn row(job: &Job, now: Timestamp) -> [String; 12] {
    [
        job.namespace.clone(),
        job.name.clone(),
        state_cell(job.state(), job.stuck),
        job.reason.clone(),
        job.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        fault_cell(job.fault()),
        pods(job),
        age(&job.history, now),
        run_time(&job.history, now),
        job.cron_job.clone(),
        job.uid.clone(),
        task_view::message_cell(&job.message),
    ]
}

/// Such as `2/5 succeeded, 1 failed`.
fn pods(job: &Job) -> String {
    let counts = job.pods.unwrap_or_default();
    let needed = job.completions.map(|completions| format!("/{completions}")).unwrap_or_default();
    let others = [(counts.active, "active"), (counts.failed, "failed")].into_iter().filter(|(count, _)| *count > 0);
    let others: String = others.map(|(count, what)| format!(", {count} {what}")).collect();
    format!("{}{needed} succeeded{others}", counts.succeeded)
}

/// `tasks` are its newest, if they are to be shown.
pub fn details(job: &Job, tasks: &[Task]) -> String {
    let reason = if job.reason.is_empty() { String::new() } else { format!(" ({})", job.reason) };
    let headline = format!("{}/job/{}: {}{reason}", job.namespace, job.name, job.state().label());
    let stuck = job.stuck.then_some("It has made no progress for too long.");
    let notes = job.message.lines().chain(fault_note(job.fault())).chain(stuck);
    let notes: String = notes.map(|line| format!("  {}\n", printable(line))).collect();

    let facts = [
        ("uid", format!("{}{}", job.uid, if job.job_deleted { ", deleted" } else { "" })),
        ("CronJob", job.cron_job.clone()),
        ("pods", pods(job)),
        ("condition", job.condition_reason.clone()),
        ("decided by", job.deciding_pod_name.clone()),
        ("exit code", job.exit_code.map(|code| code.to_string()).unwrap_or_default()),
    ];
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.into(), value]);
    let rows = tasks.iter().map(|task| task_view::row(task, Timestamp::now()));
    // The namespace and the key are the same for all.
    let rows = rows.map(|row| row.into_iter().take(task_view::NARROW_COLUMNS - 1).skip(1));
    let sections =
        task_view::sections([("history", history_table(&job.history)), ("newest tasks", table("    ", rows))]);
    let gap = if notes.is_empty() { "" } else { "\n" };
    format!("{}\n{notes}{gap}{}{sections}", printable(&headline), table("  ", facts))
}
