//! The requests that end one pod.

use std::sync::Arc;

use futures::TryStreamExt;
use jiff::Timestamp;

use super::{
    Drains,
    hold::some_of,
    record::Record,
    scene::{Resident, Work},
    stats,
};
use crate::{
    api::ShutdownSidecarRequest,
    cluster::{ApiError, Obstacle, Severity, Subject},
    error::Result,
    herd::Herd,
    model::{Node, Pod},
    task::Mark,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Removal {
    Evicted,
    Forced,
}

/// Evicts the pod. With `force`, which is the state that allowed it, a budget's refusal leads to a deletion.
pub async fn remove(
    drains: &Drains,
    resident: &Resident,
    was_refused: bool,
    force: Option<(Arc<Node>, Record)>,
) -> Result<Removal, ApiError> {
    let (herd, meta) = (&*drains.herd, &resident.pod.meta);
    let eviction = async {
        // Asking first spares a pod that is held two writes for each try.
        if needs_mark(resident) && (was_refused || !resident.budgets.is_empty()) {
            herd.api.rehearse_eviction(meta).await?;
        }
        marked(herd, resident, herd.api.evict(meta)).await
    };
    let eviction = eviction.await;
    stats::count_eviction(herd, eviction.as_ref().err().map(Obstacle::of));
    let (removal, action) = match (eviction, force) {
        (Ok(()), _) => (Removal::Evicted, "evict"),
        (Err(error), Some((node, record))) if Obstacle::of(&error).is_budget() => {
            delete_past_budget(herd, resident, &node, record).await?;
            (Removal::Forced, "force_delete")
        }
        (Err(error), _) => return Err(error),
    };
    let (node, namespace, pod, uid) = (&*resident.pod.node, &*meta.namespace, &*meta.name, &*meta.uid);
    tracing::info!(target: "audit", action, cluster = herd.name(), node, namespace, pod, uid, "a drain ended a pod");
    Ok(removal)
}

async fn delete_past_budget(herd: &Herd, resident: &Resident, node: &Node, mut record: Record) -> Result<(), ApiError> {
    let meta = &resident.pod.meta;
    let deletion = async {
        // First, and only on the version of the node that allowed it: no crash or rival can then shorten the interval.
        (record.last_forced, record.last_forced_pod) = (Some(Timestamp::now()), Some(meta.uid.clone()));
        herd.api.patch::<Node>("", &node.meta.name, &record.patch(node, None)).await?;
        herd.api.delete_pod(meta, None).await
    };
    marked(herd, resident, deletion).await?;

    stats::count_forced(herd);
    let budgets = some_of(resident.budgets.iter().map(|budget| &budget.meta.name));
    let message = format!("deleted {}/{} past the disruption budget {budgets}", meta.namespace, meta.name);
    for subject in [Subject::Node(&node.meta), Subject::Pod(meta)] {
        herd.api.record_event(subject, Severity::Warning, "DrainForced", &message);
    }
    Ok(())
}

/// Another's mark, such as that of a `KillTask` under way, keeps the credit.
fn needs_mark(resident: &Resident) -> bool {
    resident.work == Work::Unfinished && Mark::on(&resident.pod).is_none_or(|mark| mark == Mark::Drain)
}

/// Runs `ending` with an unfinished task marked as drained, and takes the mark back if it fails.
async fn marked(
    herd: &Herd,
    resident: &Resident,
    ending: impl Future<Output = Result<(), ApiError>>,
) -> Result<(), ApiError> {
    if !needs_mark(resident) {
        return ending.await;
    }
    let meta = &resident.pod.meta;
    let result = match herd.api.annotate_pod(meta, &Mark::Drain.annotations()).await {
        Ok(_) => ending.await,
        Err(unanswered @ ApiError::Unreachable { .. }) => Err(unanswered),
        Err(refused) => return Err(refused),
    };
    if result.is_err() {
        herd.erase_mark(meta).await;
    }
    result
}

pub async fn stop_sidecars(drains: &Drains, pod: &Pod) -> Result<()> {
    let request = ShutdownSidecarRequest {
        namespace: pod.meta.namespace.to_string(),
        pod_name: pod.meta.name.to_string(),
        uid: pod.meta.uid.to_string(),
        ..Default::default()
    };
    drains.sidecars.shutdown(request).await?.try_for_each(|_| std::future::ready(Ok(()))).await
}
