//! A task, laid out for a person.

use super::output::{printable, table, time};
use crate::api::{Container, Fault, PodEvent, Task, TaskState};

pub const COLUMNS: [&str; 6] = ["NAMESPACE", "POD", "STATE", "REASON", "EXIT", "KEY"];

pub fn row(task: &Task) -> [String; 6] {
    let state = format!("{}{}", task.state().label(), if task.stuck { " (stuck)" } else { "" });
    let exit_code = task.exit_code.map(|code| code.to_string()).unwrap_or_default();
    [task.namespace.clone(), task.pod_name.clone(), state, task.reason.clone(), exit_code, task.key.clone()]
}

pub fn details(task: &Task, events: &[PodEvent]) -> String {
    let reason = if task.reason.is_empty() { String::new() } else { format!(" ({})", task.reason) };
    let headline = format!("{}/{}: {}{reason}", task.namespace, task.pod_name, task.state().label());
    let notes: String =
        task.message.lines().chain(notes(task)).map(|line| format!("  {}\n", printable(line))).collect();

    let node =
        task.node.as_ref().map(|node| [&*node.name, &node.ip, &node.zone, &node.instance_type].map(String::from));
    let node = node.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(", ");
    let phase = format!("{}{}", task.pod_phase, if task.pod_deleted { ", deleted" } else { "" });
    let facts = [
        ("key", format!("{} ({})", task.key, task.profile)),
        ("uid", task.uid.clone()),
        ("pod", phase),
        ("exit code", task.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("fault rule", task.fault_rule.clone()),
        ("node", node),
        ("pod IPs", task.pod_ips.join(", ")),
    ];
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.into(), value]);
    let history = task
        .history
        .iter()
        .map(|step| [time(step.time), step.state().label().into(), if step.inferred { "inferred" } else { "" }.into()]);
    let events = events
        .iter()
        .map(|event| [time(event.last_time), event.reason.clone(), format!("x{}", event.count), event.message.clone()]);

    let sections = [
        ("history", table("    ", history)),
        ("containers", table("    ", task.containers.iter().map(container_row))),
        ("attributes", table("    ", task.attributes.iter().map(|(name, value)| [name.clone(), value.clone()]))),
        ("warning events", table("    ", events)),
    ];
    let sections: String = sections
        .iter()
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(title, rows)| format!("\n  {title}\n{rows}"))
        .collect();
    let gap = if notes.is_empty() { "" } else { "\n" };
    format!("{}\n{notes}{gap}{}{sections}", printable(&headline), table("  ", facts))
}

/// What the task's flags mean for whoever has to act.
fn notes(task: &Task) -> impl Iterator<Item = &str> {
    let (state, phase) = (task.state(), &*task.pod_phase);
    let is_terminal = state.is_terminal();
    [
        (task.fault() == Fault::User, "The fault lies with the task or its owner."),
        (task.retryable, "The infrastructure is at fault: a retry may well succeed."),
        (task.fault() == Fault::Unknown, "Nothing on record says whose fault it is."),
        (task.stuck, "It has made no progress for too long."),
        (is_terminal && !task.started, "The work never started."),
        (is_terminal && !task.stop_confirmed, "Nothing confirms that the process has stopped."),
        (
            state.is_unsuccessful() && phase == "Succeeded",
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
