//! The calls about one task: `GetTask`, `KillTask`, `GetTaskLogs` and `ShutdownSidecar`.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use super::{Cluster, requests};
use crate::{
    api::{ShutdownSidecarRequest, ShutdownSidecarResponse, *},
    error::{Error, Result, Steps},
    feed::Query,
    logs::{LogPiece, LogRequest},
    model::{check_dns_label, check_dns_subdomain},
    sidecar::{Exec, Selection, Sidecars},
    work::Kind,
};

pub async fn get(cluster: &Cluster, request: GetTaskRequest) -> Result<GetTaskResponse> {
    let GetTaskRequest { namespace, profile, uid, key, pod_name, .. } = request;
    let query = requests::query(Kind::Task, Query { namespace, profile, uid, key, name: pod_name }, &cluster.view)?;
    let task = cluster.lookup.newest(Kind::Task, &query).await?;
    let events = cluster.view.cache().warnings_of(&task.namespace, &task.uid);
    let events = events.iter().map(Into::into);
    Ok(GetTaskResponse {
        task: Some(task.task()),
        events: events.collect(),
        gaps: cluster.lookup.gaps_after(&task, &query),
    })
}

pub async fn kill(cluster: &Cluster, request: KillTaskRequest) -> Result<KillTaskResponse> {
    let KillTaskRequest { namespace, profile, uid, key, pod_name, grace_period, reason, .. } = request;
    let query =
        requests::query_to_kill(Kind::Task, Query { namespace, profile, uid, key, name: pod_name }, &cluster.view)?;
    let reason = requests::kill_reason(reason)?;
    let grace_period = requests::from_duration("grace_period", grace_period)?;
    let task = cluster.killer.kill(Kind::Task, &query, grace_period, reason).await?.task();

    let job = cluster.view.get(Kind::Job, &task.job_uid).filter(|job| job.namespace == task.namespace);
    let job_goes_on = !task.job_uid.is_empty() && job.is_none_or(|job| !TaskState::Running.comes_before(job.state));
    let mut warning = String::new();
    if job_goes_on && task.state() != TaskState::Succeeded {
        warning = format!(
            "this pod is one try of the Job {job}, which will replace it while it has tries left; to end the work, \
             use KillJob or `podherd kill -n {namespace} job/{job}`",
            job = task.job_name,
            namespace = task.namespace,
        );
    }
    Ok(KillTaskResponse { task: Some(task), warning })
}

pub async fn logs(cluster: &Cluster, request: GetTaskLogsRequest) -> Result<Steps<GetTaskLogsResponse>> {
    let GetTaskLogsRequest { namespace, profile, uid, key, pod_name, container, tail_lines, follow, .. } = request;
    let query = requests::query(Kind::Task, Query { namespace, profile, uid, key, name: pod_name }, &cluster.view)?;
    let tail_lines = usize::try_from(tail_lines).map_err(|_| Error::invalid("tail_lines", "it can't be negative"))?;
    let task = cluster.lookup.newest(Kind::Task, &query).await?;

    let request = LogRequest { container, tail_lines: (tail_lines > 0).then_some(tail_lines), follow };
    let pieces = cluster.logs.open(&task, request).await?;
    let respond = |LogPiece { data, source, container, note }| GetTaskLogsResponse {
        data: data.into(),
        source: source.into(),
        container,
        note,
    };
    Ok(pieces.map_ok(respond).boxed())
}

pub async fn stop_sidecars(
    sidecars: &Arc<Sidecars>,
    request: ShutdownSidecarRequest,
    exec: Exec,
) -> Result<Steps<ShutdownSidecarResponse>> {
    let ShutdownSidecarRequest { namespace, pod_name, uid, containers, dry_run, let_flush, .. } = request;
    check_dns_label(&namespace).map_err(|problem| Error::invalid("namespace", problem))?;
    check_dns_subdomain(&pod_name).map_err(|problem| Error::invalid("pod_name", problem))?;
    for name in &containers {
        check_dns_label(name).map_err(|problem| Error::invalid("containers", problem))?;
    }
    let selection = Selection { namespace, pod_name, uid, containers, let_flush };
    if dry_run {
        return Ok(stream::iter(sidecars.preview(&selection).await?).map(Ok).boxed());
    }
    sidecars.stop(selection, exec).await
}
