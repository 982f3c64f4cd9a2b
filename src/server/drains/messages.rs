//! Turns the steps and statuses of drains, rolls and resumptions into messages.

use crate::{
    api::{self, *},
    drain::{
        self, DrainOptions, DrainStatus, NodeState, ResumeEvent, ResumeProgress, RollOutcome, RollStatus, RollStep,
        Step, StepKind,
    },
    model::{DrainPolicy, time::Period},
};

fn count(items: usize) -> i32 {
    items.try_into().unwrap_or(i32::MAX)
}

fn step_and_reason(kind: &StepKind) -> (DrainStep, &str) {
    match kind {
        StepKind::Started => (DrainStep::Cordoned, "Started"),
        StepKind::Attached => (DrainStep::Cordoned, "Attached"),
        StepKind::OptionsChanged => (DrainStep::OptionsChanged, "OptionsChanged"),
        StepKind::Skipped(skip) => (DrainStep::Skipped, skip.as_ref()),
        StepKind::Waiting { reason, .. } => (DrainStep::Waiting, reason.as_ref()),
        StepKind::Evicted => (DrainStep::Evicted, "Evicted"),
        StepKind::Forced => (DrainStep::Forced, "OverrideBudgets"),
        StepKind::Gone => (DrainStep::Gone, "Gone"),
        StepKind::Finished(skip) => (DrainStep::Gone, skip.as_ref()),
        StepKind::Drained => (DrainStep::Done, "Drained"),
        StepKind::WouldCordon => (DrainStep::Planned, "Cordon"),
        StepKind::WouldEvict => (DrainStep::Planned, "Evict"),
        StepKind::WouldForce => (DrainStep::Planned, "Force"),
        StepKind::WouldStopSidecars => (DrainStep::Planned, "StopSidecars"),
        StepKind::LosesEmptyDir => (DrainStep::Warning, "EmptyDir"),
        StepKind::UsesLastTry => (DrainStep::Warning, "LastTry"),
        StepKind::RollStarted => (DrainStep::Rolling, "Started"),
        StepKind::RollAttached => (DrainStep::Rolling, "Attached"),
        StepKind::AwaitsTurn => (DrainStep::Queued, "AwaitingTurn"),
        StepKind::Resumed => (DrainStep::Resumed, "Resumed"),
        StepKind::BackInService => (DrainStep::Finished, "BackInService"),
        StepKind::NodeDeleted => (DrainStep::Finished, "NodeDeleted"),
        StepKind::LeftRoll => (DrainStep::Finished, "LeftRoll"),
        StepKind::RollComplete => (DrainStep::Done, "RollComplete"),
        StepKind::WouldRoll => (DrainStep::Planned, "Roll"),
    }
}

pub fn step_message(step: Step, drain_id: &str) -> DrainNodeResponse {
    let (kind, reason) = step_and_reason(&step.kind);
    let until = match step.kind {
        StepKind::Waiting { until, .. } => until,
        _ => None,
    };
    let pod = step.pod.unwrap_or_default();
    DrainNodeResponse {
        step: kind.into(),
        namespace: pod.namespace.to_string(),
        pod_name: pod.name.to_string(),
        uid: pod.uid.to_string(),
        reason: reason.into(),
        message: step.message,
        time: Some(api::timestamp(step.time)),
        remaining: count(step.remaining),
        until: until.map(api::timestamp),
        drain_id: drain_id.into(),
    }
}

pub fn roll_step_message(step: RollStep, roll_id: &str) -> DrainNodesResponse {
    let inner = step_message(step.step, "");
    DrainNodesResponse {
        step: inner.step,
        node: step.node.into(),
        namespace: inner.namespace,
        pod_name: inner.pod_name,
        uid: inner.uid,
        reason: inner.reason,
        message: inner.message,
        time: inner.time,
        remaining: inner.remaining,
        until: inner.until,
        roll_id: roll_id.into(),
        drained_nodes: count(step.drained),
        total_nodes: count(step.total),
    }
}

fn hold_message(wait: Step, node: &str) -> DrainHold {
    let DrainNodeResponse { namespace, pod_name, uid, reason, message, until, .. } = step_message(wait, "");
    DrainHold { namespace, pod_name, uid, reason, message, until, node: node.into() }
}

pub fn roll_message(cluster: &str, status: RollStatus) -> Roll {
    let state = match status.outcome {
        None => RollState::Rolling,
        Some(RollOutcome::Done) => RollState::Done,
        Some(RollOutcome::TimedOut) => RollState::TimedOut,
        Some(RollOutcome::Cancelled) => RollState::Cancelled,
    };
    let settings = status.settings;
    let request = DrainNodesRequest {
        label_selector: status.selector,
        max_unavailable: settings.max_unavailable.to_string(),
        by_label: settings.by_label.into(),
        wait_for_resume: settings.wait_for_resume.then_some(true),
        require_resume: settings.require_resume.then_some(true),
        ..DrainNodesRequest::with_drain_options(request_message(cluster, "", settings.options))
    };
    Roll {
        id: status.id.into(),
        state: state.into(),
        start_time: Some(api::timestamp(status.started)),
        request: Some(request),
        nodes: status.nodes.into_iter().map(roll_node_message).collect(),
        total_nodes: count(status.size),
        holds: status.waits.into_iter().map(|wait| hold_message(wait.step, &wait.node)).collect(),
    }
}

fn roll_node_message(node: drain::MemberStatus) -> api::RollNode {
    let state = match node.state {
        NodeState::Waiting => RollNodeState::Waiting,
        NodeState::Draining => RollNodeState::Draining,
        NodeState::Drained => RollNodeState::Drained,
        NodeState::Returning => RollNodeState::Returning,
        NodeState::Done => RollNodeState::Done,
    };
    api::RollNode { node: node.name.into(), state: state.into(), group: node.group.into() }
}

pub fn status_message(cluster: &str, status: DrainStatus) -> Drain {
    Drain {
        node: status.node.to_string(),
        state: status.state.into(),
        start_time: Some(api::timestamp(status.started)),
        request: Some(request_message(cluster, &status.node, status.options)),
        last_forced_time: status.last_forced.map(api::timestamp),
        remaining: count(status.remaining),
        holds: status.waits.into_iter().map(|wait| hold_message(wait, "")).collect(),
    }
}

/// The request that would begin a drain with these options.
fn request_message(cluster: &str, node: &str, options: DrainOptions) -> DrainNodeRequest {
    let duration = |period: Period| Some(api::duration(period.0));
    DrainNodeRequest {
        cluster: cluster.into(),
        node: node.into(),
        wait_for_tasks: options.wait_for_tasks.and_then(duration),
        timeout: options.timeout.and_then(duration),
        override_budgets: options.override_budgets.map(|it| OverrideBudgets {
            grace_period: duration(it.grace_period),
            interval: duration(it.interval),
            min_pod_age: duration(it.min_pod_age),
            min_ready_sibling_age: duration(it.min_ready_sibling_age),
            min_unready_sibling_age: duration(it.min_unready_sibling_age),
        }),
        policies: options.policies.into_iter().map(policy_message).collect(),
        ..options.switches.as_changes().into_request()
    }
}

fn policy_message(policy: drain::WorkPolicy) -> api::WorkPolicy {
    let wait_at_most = match policy.policy {
        DrainPolicy::Wait => None,
        DrainPolicy::WaitAtMost(period) => Some(api::duration(period.0)),
    };
    api::WorkPolicy { label_selector: policy.selector.to_string(), profile: policy.profile.into(), wait_at_most }
}

pub fn resume_message(progress: ResumeProgress) -> ResumeNodesResponse {
    let (step, reason) = match progress.event {
        ResumeEvent::WouldUncordon => (ResumeStep::Planned, "Uncordon"),
        ResumeEvent::WouldClearMarks => (ResumeStep::Planned, "ClearMarks"),
        ResumeEvent::Uncordoned => (ResumeStep::Uncordoned, "Uncordoned"),
        ResumeEvent::Deleted => (ResumeStep::Skipped, "NodeDeleted"),
        ResumeEvent::CordonedByOther => (ResumeStep::Skipped, "Cordoned"),
        ResumeEvent::Unfit(unfit) => (ResumeStep::Waiting, unfit.reason()),
        ResumeEvent::Ready => (ResumeStep::Ready, "Ready"),
        ResumeEvent::CacheStale(_) => (ResumeStep::Waiting, "CacheStale"),
        ResumeEvent::TooFewNodes { .. } => (ResumeStep::Waiting, "TooFewNodes"),
        ResumeEvent::Done { .. } => (ResumeStep::Done, "Resumed"),
    };
    ResumeNodesResponse {
        step: step.into(),
        node: progress.node.to_string(),
        reason: reason.into(),
        message: progress.event.message(),
        time: Some(api::timestamp(progress.time)),
        ready: count(progress.ready),
        wanted: count(progress.wanted),
    }
}
