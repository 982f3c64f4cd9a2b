//! `DrainNode`, `ListDrains`, `CancelDrain` and `ResumeNodes`: checks the requests, and turns the answers into messages.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};

use super::requests::from_duration;
use crate::{
    api::{self, *},
    drain::{
        DrainStatus, Drains, OptionChanges, Options, Phase, Resume, ResumeEvent, ResumeProgress, Skip, Step, StepKind,
        Thresholds,
    },
    error::{Error, Result, Steps},
    model::{Selector, check_dns_subdomain, time::Period},
};

pub async fn drain(drains: &Arc<Drains>, request: DrainNodeRequest) -> Result<Steps<DrainNodeResponse>> {
    check_node("node", &request.node)?;
    let changes = option_changes(&request)?;
    let steps = if request.dry_run {
        stream::iter(drains.preview(&request.node, &changes).await?).map(Ok).boxed()
    } else {
        drains.start_drain(&request.node, &changes).await?
    };
    Ok(steps.map_ok(step_message).map_err(Error::from).boxed())
}

pub async fn list(drains: &Drains) -> Result<ListDrainsResponse> {
    let statuses = drains.statuses().await?;
    Ok(ListDrainsResponse { drains: statuses.into_iter().map(|it| status_message(drains.cluster(), it)).collect() })
}

pub async fn cancel(drains: &Drains, request: CancelDrainRequest) -> Result<CancelDrainResponse> {
    check_node("node", &request.node)?;
    let status = drains.cancel_drain(&request.node).await?;
    Ok(CancelDrainResponse { drain: Some(status_message(drains.cluster(), status)) })
}

pub async fn resume(drains: &Arc<Drains>, request: ResumeNodesRequest) -> Result<Steps<ResumeNodesResponse>> {
    let steps = drains.resume_nodes(checked_resume(request)?).await?;
    Ok(steps.map_ok(resume_message).map_err(Error::from).boxed())
}

fn check_node(field: &'static str, name: &str) -> Result<()> {
    check_dns_subdomain(name).map_err(|problem| Error::invalid(field, problem))
}

fn period(field: &'static str, duration: Option<prost_types::Duration>) -> Result<Option<Period>> {
    Ok(from_duration(field, duration)?.map(Period::from))
}

fn option_changes(request: &DrainNodeRequest) -> Result<OptionChanges> {
    Ok(OptionChanges {
        wait_for_tasks: period("wait_for_tasks", request.wait_for_tasks)?,
        timeout: period("timeout", request.timeout)?,
        evict_unmanaged: request.evict_unmanaged,
        override_budgets: request.override_budgets.map(thresholds).transpose()?,
        override_markers: request.override_markers,
        honor_safe_to_evict: request.honor_safe_to_evict,
        wait_for_volumes: request.wait_for_volumes,
    })
}

fn thresholds(given: OverrideBudgets) -> Result<Thresholds> {
    let default = Thresholds::default();
    Ok(Thresholds {
        grace_period: period("override_budgets.grace_period", given.grace_period)?.unwrap_or(default.grace_period),
        interval: period("override_budgets.interval", given.interval)?.unwrap_or(default.interval),
        min_pod_age: period("override_budgets.min_pod_age", given.min_pod_age)?.unwrap_or(default.min_pod_age),
        min_ready_sibling_age: period("override_budgets.min_ready_sibling_age", given.min_ready_sibling_age)?
            .unwrap_or(default.min_ready_sibling_age),
        min_unready_sibling_age: period("override_budgets.min_unready_sibling_age", given.min_unready_sibling_age)?
            .unwrap_or(default.min_unready_sibling_age),
    })
}

fn checked_resume(request: ResumeNodesRequest) -> Result<Resume> {
    let parsed: Selector = request.label_selector.parse().map_err(|it| Error::invalid("label_selector", it))?;
    let selector = if parsed.0.is_empty() { None } else { Some((parsed, request.label_selector)) };
    if selector.is_none() && request.nodes.is_empty() {
        return Err(Error::invalid("nodes", "name the nodes, or give a label_selector"));
    }
    for name in &request.nodes {
        check_node("nodes", name)?;
    }
    let nodes = BTreeSet::from_iter(request.nodes);
    let min_nodes = match usize::try_from(request.min_nodes) {
        Ok(min_nodes) if selector.is_some() || min_nodes <= nodes.len() => min_nodes,
        _ => return Err(Error::invalid("min_nodes", "it must be between zero and the number of nodes selected")),
    };
    Ok(Resume {
        nodes,
        selector,
        min_nodes,
        timeout: period("timeout", request.timeout)?.filter(|timeout| !timeout.0.is_zero()),
        lift_other_cordons: request.lift_other_cordons,
        dry_run: request.dry_run,
    })
}

fn count(items: usize) -> i32 {
    items.try_into().unwrap_or(i32::MAX)
}

fn step_and_reason(kind: &StepKind) -> (DrainStep, &str) {
    match kind {
        StepKind::Started => (DrainStep::Cordoned, "Started"),
        StepKind::Attached => (DrainStep::Cordoned, "Attached"),
        StepKind::OptionsChanged => (DrainStep::OptionsChanged, "OptionsChanged"),
        StepKind::Skipped(skip) => (DrainStep::Skipped, skip_reason(*skip)),
        StepKind::Waiting { reason, .. } => (DrainStep::Waiting, reason.as_str()),
        StepKind::Evicted => (DrainStep::Evicted, "Evicted"),
        StepKind::Forced => (DrainStep::Forced, "OverrideBudgets"),
        StepKind::Gone => (DrainStep::Gone, "Gone"),
        StepKind::Finished(skip) => (DrainStep::Gone, skip_reason(*skip)),
        StepKind::Drained => (DrainStep::Done, "Drained"),
        StepKind::WouldCordon => (DrainStep::Planned, "Cordon"),
        StepKind::WouldEvict => (DrainStep::Planned, "Evict"),
        StepKind::WouldForce => (DrainStep::Planned, "Force"),
        StepKind::WouldStopSidecars => (DrainStep::Planned, "StopSidecars"),
        StepKind::WouldLoseEmptyDir => (DrainStep::Warning, "EmptyDir"),
    }
}

fn skip_reason(skip: Skip) -> &'static str {
    match skip {
        Skip::Mirror => "Mirror",
        Skip::DaemonSet => "DaemonSet",
        Skip::Marker => "SkipMarker",
        Skip::Finished(_) => "Finished",
    }
}

fn step_message(step: Step) -> DrainNodeResponse {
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
    }
}

fn hold_message(wait: Step) -> DrainHold {
    let DrainNodeResponse { namespace, pod_name, uid, reason, message, until, .. } = step_message(wait);
    DrainHold { namespace, pod_name, uid, reason, message, until }
}

fn status_message(cluster: &str, status: DrainStatus) -> Drain {
    let state = match status.phase {
        Phase::Queued => DrainState::Queued,
        Phase::Draining => DrainState::Draining,
        Phase::Drained => DrainState::Drained,
        Phase::TimedOut => DrainState::TimedOut,
        Phase::Cancelled => DrainState::Cancelled,
    };
    Drain {
        node: status.node.to_string(),
        state: state.into(),
        start_time: Some(api::timestamp(status.started)),
        request: Some(request_message(cluster, &status.node, status.options)),
        last_forced_time: status.last_forced.map(api::timestamp),
        remaining: count(status.remaining),
        holds: status.waits.into_iter().map(hold_message).collect(),
    }
}

/// The request that would begin a drain with these options.
fn request_message(cluster: &str, node: &str, options: Options) -> DrainNodeRequest {
    let duration = |period: Period| Some(api::duration(period.0));
    DrainNodeRequest {
        cluster: cluster.into(),
        node: node.into(),
        dry_run: false,
        wait_for_tasks: options.wait_for_tasks.and_then(duration),
        timeout: options.timeout.and_then(duration),
        evict_unmanaged: options.evict_unmanaged.then_some(true),
        override_budgets: options.override_budgets.map(|it| OverrideBudgets {
            grace_period: duration(it.grace_period),
            interval: duration(it.interval),
            min_pod_age: duration(it.min_pod_age),
            min_ready_sibling_age: duration(it.min_ready_sibling_age),
            min_unready_sibling_age: duration(it.min_unready_sibling_age),
        }),
        override_markers: options.override_markers.then_some(true),
        honor_safe_to_evict: options.honor_safe_to_evict.then_some(true),
        wait_for_volumes: options.wait_for_volumes.then_some(true),
    }
}

fn resume_message(progress: ResumeProgress) -> ResumeNodesResponse {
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
