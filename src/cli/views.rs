//! Tasks and Jobs, laid out for a person.

use jiff::Timestamp;

use super::output::{printable, short_duration, table, time};
use crate::{
    api::{
        self, Container, FailingNode, FailingNodeState, Fault, Gap, Job, Notice, PodEvent, Resources, Task, TaskState,
        Transition,
    },
    model::{shorten, time::between},
    work::transitions,
};

pub const TASK_COLUMNS: [&str; 16] = [
    "NAMESPACE",
    "POD",
    "STATE",
    "REASON",
    "EXIT",
    "FAULT",
    "NODE",
    "AGE",
    "ENDED",
    "JOB",
    "WORKLOAD",
    "RAN",
    "KEY",
    "PROFILE",
    "UID",
    "MESSAGE",
];
/// How many of them are shown without `-o wide`.
pub const TASK_NARROW_COLUMNS: usize = 11;

pub fn task_row(task: &Task, now: Timestamp) -> [String; 16] {
    [
        task.namespace.clone(),
        task.pod_name.clone(),
        state_cell(task.state(), task.stuck),
        reason_cell(task),
        task.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        fault_cell(task.fault()),
        task.node.as_ref().map(|node| node.name.clone()).unwrap_or_default(),
        age(&task.history, now),
        time(transitions::end_time(&task.history)),
        task.job_name.clone(),
        task.workload.clone(),
        run_time(&task.history, now),
        task.key.clone(),
        task.profile.clone(),
        task.uid.clone(),
        message_cell(&task.message),
    ]
}

pub fn state_cell(state: TaskState, is_stuck: bool) -> String {
    format!("{}{}", state.label(), if is_stuck { " (stuck)" } else { "" })
}

/// A task that has yet to end also shows its notice there.
fn reason_cell(task: &Task) -> String {
    match task.notice.as_ref().filter(|_| !task.state().is_terminal()) {
        Some(notice) => format!("{} (notice: {})", task.reason, notice_cell(notice)).trim_start().into(),
        None => task.reason.clone(),
    }
}

fn notice_cell(notice: &Notice) -> String {
    match notice.deadline {
        Some(_) => format!("{} by {}", notice.cause, time(notice.deadline)),
        None => notice.cause.clone(),
    }
}

pub fn fault_cell(fault: Fault) -> String {
    if fault == Fault::Unspecified { String::new() } else { fault.label().to_lowercase() }
}

pub fn message_cell(message: &str) -> String {
    shorten(message.lines().next().unwrap_or_default(), 200).into()
}

/// The time since its creation.
pub fn age(history: &[Transition], now: Timestamp) -> String {
    transitions::entered(history, TaskState::Pending)
        .map(|created| short_duration(between(created, now)))
        .unwrap_or_default()
}

/// How long it ran, or has run so far.
pub fn run_time(history: &[Transition], now: Timestamp) -> String {
    let ended = transitions::end_time(history).and_then(api::from_timestamp).unwrap_or(now);
    transitions::entered(history, TaskState::Running)
        .map(|started| short_duration(between(started, ended)))
        .unwrap_or_default()
}

pub fn history_table(history: &[Transition]) -> String {
    let row = |step: &Transition| {
        let note = if step.inferred && step.reason.is_empty() { "inferred" } else { &step.reason };
        [time(step.time), step.state().label().into(), note.into()]
    };
    table("    ", history.iter().map(row))
}

/// One task or Job in full. Facts and sections that are empty are left out.
fn details<'a>(
    headline: &str,
    reason: &str,
    notes: impl Iterator<Item = &'a str>,
    facts: &[(&str, String)],
    sections: &[(&str, String)],
) -> String {
    let reason = if reason.is_empty() { String::new() } else { format!(" ({reason})") };
    let notes: String = notes.map(|line| format!("  {}\n", printable(line))).collect();
    let gap = if notes.is_empty() { "" } else { "\n" };
    let is_filled = |(_, text): &&(&str, String)| !text.is_empty();
    let facts = table("  ", facts.iter().filter(is_filled).map(|(name, value)| [(*name).into(), value.clone()]));
    let sections: String =
        sections.iter().filter(is_filled).map(|(title, rows)| format!("\n  {title}\n{rows}")).collect();
    format!("{}{}\n{notes}{gap}{facts}{sections}", printable(headline), printable(&reason))
}

pub fn fault_note(fault: Fault) -> Option<&'static str> {
    match fault {
        Fault::Unspecified => None,
        Fault::User => Some("The fault lies with the task or its owner."),
        Fault::Infrastructure => Some("The infrastructure is at fault: a retry may well succeed."),
        Fault::Unknown => Some("Nothing on record says whose fault it is."),
        Fault::None => Some("This is no failure."),
    }
}

pub fn task_details(task: &Task, events: &[PodEvent]) -> String {
    let headline = format!("{}/{}: {}", task.namespace, task.pod_name, task.state().label());
    let notes = task.message.lines().chain(fault_note(task.fault())).chain(notes(task));

    let node =
        task.node.as_ref().map(|node| [&*node.name, &node.ip, &node.zone, &node.instance_type].map(String::from));
    let node = node.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ");
    let phase = format!("{}{}", task.pod_phase, if task.pod_deleted { ", deleted" } else { "" });
    let facts = [
        ("key", format!("{} ({})", task.key, task.profile)),
        ("uid", task.uid.clone()),
        ("workload", task.workload.clone()),
        ("Job", task.job_name.clone()),
        ("requests", task.requests.map(requests_cell).unwrap_or_default()),
        ("pod", phase),
        ("exit code", task.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("fault rule", task.fault_rule.clone()),
        ("node", node),
        ("notice", task.notice.as_ref().map(|it| format!("{}: {}", notice_cell(it), it.message)).unwrap_or_default()),
        ("pod IPs", task.pod_ips.join(", ")),
    ];
    let events = events
        .iter()
        .map(|event| [time(event.last_time), event.reason.clone(), format!("x{}", event.count), event.message.clone()]);

    let sections = [
        ("history", history_table(&task.history)),
        ("containers", table("    ", task.containers.iter().map(container_row))),
        ("attributes", table("    ", task.attributes.iter().map(|(name, value)| [name.clone(), value.clone()]))),
        ("warning events", table("    ", events)),
    ];
    details(&headline, &task.reason, notes, &facts, &sections)
}

fn requests_cell(Resources { cpu_millis, memory_bytes, gpus }: Resources) -> String {
    let parts = [
        (cpu_millis > 0).then(|| format!("{} CPU", cpu_millis as f64 / 1000.0)),
        (memory_bytes > 0).then(|| format!("{} MiB", memory_bytes.unsigned_abs().div_ceil(1 << 20))),
        (gpus > 0).then(|| format!("{gpus} GPU")),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// What the task's flags mean for whoever has to act.
fn notes(task: &Task) -> impl Iterator<Item = &str> {
    let (state, phase) = (task.state(), &*task.pod_phase);
    let is_terminal = state.is_terminal();
    [
        (task.stuck, "It has made no progress for too long."),
        (is_terminal && !task.started, "The work never started."),
        (is_terminal && !task.stop_confirmed, "Nothing confirms that the process has stopped."),
        (
            state.is_failure(task.fault()) && phase == "Succeeded",
            "The pod's phase says Succeeded, but the work did not finish by itself.",
        ),
        (
            state == TaskState::Succeeded && phase == "Failed",
            "The pod's phase says Failed, but that is not about the main containers.",
        ),
        (
            is_terminal && task.stop_confirmed && phase == "Running" && !task.pod_deleted,
            "The work is over, though the pod is still Running.",
        ),
    ]
    .into_iter()
    .filter_map(|(applies, note)| applies.then_some(note))
}

fn container_row(container: &Container) -> [String; 4] {
    let role = container.role().as_str_name().trim_start_matches("CONTAINER_ROLE_").to_lowercase().replace('_', " ");
    let details = [
        container.exit_code.map(|code| format!("exit {code}")),
        Some(container.reason.clone()).filter(|reason| !reason.is_empty()),
        (container.restart_count > 0).then(|| format!("restarts: {}", container.restart_count)),
    ];
    let state = container.state().label().replace("UNSPECIFIED", "unreported").to_lowercase();
    [container.name.clone(), role, state, details.into_iter().flatten().collect::<Vec<_>>().join(", ")]
}

pub const JOB_COLUMNS: [&str; 13] = [
    "NAMESPACE",
    "JOB",
    "STATE",
    "REASON",
    "EXIT",
    "FAULT",
    "PODS",
    "AGE",
    "ENDED",
    "RAN",
    "WORKLOAD",
    "UID",
    "MESSAGE",
];
pub const JOB_NARROW_COLUMNS: usize = 9;

pub fn job_row(job: &Job, now: Timestamp) -> [String; 13] {
    [
        job.namespace.clone(),
        job.name.clone(),
        state_cell(job.state(), job.stuck),
        job.reason.clone(),
        job.exit_code.map(|code| code.to_string()).unwrap_or_default(),
        fault_cell(job.fault()),
        pods(job),
        age(&job.history, now),
        time(transitions::end_time(&job.history)),
        run_time(&job.history, now),
        job.workload.clone(),
        job.uid.clone(),
        message_cell(&job.message),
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
pub fn job_details(job: &Job, tasks: &[Task]) -> String {
    let headline = format!("{}/job/{}: {}", job.namespace, job.name, job.state().label());
    let stuck = job.stuck.then_some("It has made no progress for too long.");
    let notes = job.message.lines().chain(fault_note(job.fault())).chain(stuck);

    let facts = [
        ("uid", format!("{}{}", job.uid, if job.job_deleted { ", deleted" } else { "" })),
        ("workload", job.workload.clone()),
        ("CronJob", job.cron_job.clone()),
        ("pods", pods(job)),
        ("condition", job.condition_reason.clone()),
        ("decided by", job.deciding_pod_name.clone()),
        ("exit code", job.exit_code.map(|code| code.to_string()).unwrap_or_default()),
    ];
    let rows = tasks.iter().map(|task| task_row(task, Timestamp::now()));
    // The namespace, the Job and the workload are the same for all.
    let rows = rows.map(|row| row.into_iter().take(TASK_NARROW_COLUMNS - 2).skip(1));
    let sections = [("history", history_table(&job.history)), ("newest tasks", table("    ", rows))];
    details(&headline, &job.reason, notes, &facts, &sections)
}

/// Warns that a name's answer may be of an earlier run.
pub fn warn_of_namesakes(gaps: &[Gap]) {
    if let (Some(first), Some(last)) = (gaps.first(), gaps.last()) {
        let (start, end) = (time(first.start), time(last.end));
        eprintln!(
            "podherd: this may be an earlier run: it was gone before podherd missed changes between {start} and {end}; --uid names one run"
        );
    }
}

/// A gap in words. `what` is "tasks" or "Jobs".
pub fn gap_line(gap: &Gap, what: &str) -> String {
    let when = match (gap.cause.as_str(), gap.start) {
        ("BeforeStart" | "Dropped", _) | (_, None) => format!("before {}", time(gap.end)),
        ("Behind", _) => format!("since {}", time(gap.start)),
        _ => format!("from {} to {}", time(gap.start), time(gap.end)),
    };
    let why = match gap.cause.as_str() {
        "BeforeStart" => "podherd's record had not begun",
        "Missed" => "podherd could not catch up on that time",
        "Behind" => "podherd's watch or its database is down",
        "Dropped" => "podherd has given up verdicts for a limit under `tasks`",
        other => other,
    };
    printable(&format!("{what} that ended {when} may be missing: {why}")).into_owned()
}

pub fn failing_node_line(node: &FailingNode) -> String {
    let FailingNode { name, message, why_unmarked, .. } = node;
    let since = time(node.marked_since);
    let line = match node.state() {
        FailingNodeState::Quarantined => {
            let until = time(node.quarantined_until);
            format!("The node {name} has been failing since {since}, and is quarantined until {until}: {message}")
        }
        FailingNodeState::Marked => format!("The node {name} has been failing since {since}: {message}"),
        FailingNodeState::Unmarked => {
            format!("The node {name} is failing: {message} It is not marked: {why_unmarked}.")
        }
        _ => format!("The node {name} may be failing: {message} It is not marked: {why_unmarked}."),
    };
    printable(&line).into_owned()
}
