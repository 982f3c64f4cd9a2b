//! `DrainNode`, `DrainNodes`, `ListDrains`, `CancelDrain` and `ResumeNodes`.

mod messages;
mod requests;

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use self::{
    messages::{resume_message, roll_message, roll_step_message, status_message, step_message},
    requests::{check_id, check_node, checked_resume, option_changes, pool, setting_changes},
};
use crate::{
    api::*,
    drain::{DrainError, Drains, Following, Forcing, resume_nodes, roll},
    error::{Error, Result, Steps},
};

pub async fn drain(
    drains: &Arc<Drains>,
    request: DrainNodeRequest,
    forcing: Forcing,
) -> Result<Steps<DrainNodeResponse>> {
    check_node("node", &request.node)?;
    let changes = option_changes(&request, drains.view())?;
    if request.dry_run {
        let steps = drains.preview(&request.node, &changes).await?;
        return Ok(stream::iter(steps).map(|step| Ok(step_message(step, ""))).boxed());
    }
    let Following { id, steps } = if request.drain_id.is_empty() {
        drains.start_drain(&request.node, &changes, forcing).await?
    } else {
        check_id("drain_id", &request.drain_id)?;
        drains.follow_drain(&request.node, &request.drain_id, forcing).await?
    };
    Ok(steps.map_ok(move |step| step_message(step, &id)).map_err(Error::from).boxed())
}

pub async fn roll(
    drains: &Arc<Drains>,
    request: DrainNodesRequest,
    forcing: Forcing,
) -> Result<Steps<DrainNodesResponse>> {
    let (pool, is_dry_run) = (pool(&request)?, request.dry_run);
    let changes = setting_changes(request, drains.view())?;
    if is_dry_run {
        return Ok(roll::preview_roll(drains, &pool, &changes)
            .await?
            .map(|step| Ok(roll_step_message(step, "")))
            .boxed());
    }
    let Following { id, steps } = roll::start_roll(drains, &pool, &changes, forcing).await?;
    Ok(steps.map_ok(move |step| roll_step_message(step, &id)).map_err(Error::from).boxed())
}

pub async fn list(drains: &Drains) -> Result<ListDrainsResponse> {
    let (statuses, rolls) = tokio::try_join!(drains.statuses(), roll::roll_statuses(drains))?;
    Ok(ListDrainsResponse {
        drains: statuses.into_iter().map(|status| status_message(drains.cluster(), status)).collect(),
        rolls: rolls.into_iter().map(|status| roll_message(drains.cluster(), status)).collect(),
    })
}

pub async fn cancel(drains: &Drains, request: CancelDrainRequest) -> Result<CancelDrainResponse> {
    let cluster = drains.cluster();
    if !request.roll_id.is_empty() {
        check_id("roll_id", &request.roll_id)?;
        if !request.node.is_empty() {
            return Err(Error::invalid("node", "give a node or roll_id, not both"));
        }
        let roll = roll::cancel_roll(drains, &request.roll_id).await?;
        return Ok(CancelDrainResponse { drain: None, roll: Some(roll_message(cluster, roll)) });
    }
    check_node("node", &request.node)?;
    let Some(id) = roll::roll_of(drains, &request.node).await? else {
        let drain = drains.cancel_drain(&request.node).await?;
        return Ok(CancelDrainResponse { drain: Some(status_message(cluster, drain)), roll: None });
    };
    let roll = roll::cancel_roll(drains, &id).await?;
    // The node may have a drain that is not the roll's, or none.
    let drain = match drains.cancel_drain(&request.node).await {
        Err(DrainError::NoDrain(_)) => None,
        drain => Some(status_message(cluster, drain?)),
    };
    Ok(CancelDrainResponse { drain, roll: Some(roll_message(cluster, roll)) })
}

pub async fn resume(drains: &Arc<Drains>, request: ResumeNodesRequest) -> Result<Steps<ResumeNodesResponse>> {
    let steps = resume_nodes(drains, checked_resume(request)?).await?;
    Ok(steps.map_ok(resume_message).map_err(Error::from).boxed())
}
