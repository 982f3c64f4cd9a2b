//! `ShutdownSidecar`: checks the request, and turns the steps into messages.

use std::sync::Arc;

use futures::{StreamExt, TryStreamExt, stream};

use crate::{
    api::{self, ShutdownSidecarRequest, ShutdownSidecarResponse},
    error::{Error, Result, Steps},
    model::{check_dns_label, check_dns_subdomain},
    sidecar::{Exec, Selection, ShutdownStep, Sidecars},
};

pub async fn shutdown(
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
    let steps = if dry_run {
        stream::iter(sidecars.preview(&selection).await?).map(Ok).boxed()
    } else {
        sidecars.stop(selection, exec).await?
    };
    Ok(steps.map_ok(response).map_err(Error::from).boxed())
}

fn response(step: ShutdownStep) -> ShutdownSidecarResponse {
    ShutdownSidecarResponse {
        step: step.kind.into(),
        container: step.container,
        message: step.message,
        time: Some(api::timestamp(step.time)),
        exit_code: step.exit_code,
        may_hold_data: step.may_hold_data,
    }
}
