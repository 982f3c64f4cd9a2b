//! Draining one node.

use indicatif::ProgressBar;
use tonic::Status;

use super::{
    lines::{pod, spinner, step_line, step_name},
    reconnect::{Reconnection, is_from_transport, out_of_reach},
};
use crate::{
    api::{DrainNodeRequest, DrainNodeResponse},
    cli::output::Output,
};

pub async fn drain(
    request: DrainNodeRequest,
    mut reconnection: Reconnection<'_>,
    output: Output,
) -> anyhow::Result<()> {
    let mut client = reconnection.connection.open().await?;
    let mut steps = client.drain_node(request.clone()).await?.into_inner();
    let progress = spinner(output);
    // Follows by the drain's id, since the first request would begin a drain anew that was cancelled meanwhile.
    let mut rejoin = DrainNodeRequest { cluster: request.cluster, node: request.node, ..DrainNodeRequest::default() };
    loop {
        let mut failure: Status = match steps.message().await {
            Ok(None) => return Ok(()),
            Ok(Some(step)) => {
                reconnection.note_progress();
                rejoin.drain_id.clone_from(&step.drain_id);
                print(&step, &progress, output)?;
                continue;
            }
            Err(status) => status,
        };
        // A dry run has no id, and an older podherd sends none.
        if rejoin.drain_id.is_empty() {
            let goes_on = is_from_transport(&failure) && !request.dry_run;
            return Err(if goes_on { out_of_reach("the drain", failure.message()) } else { failure }.into());
        }
        steps = loop {
            match reconnection.after(failure, "the drain").await?.drain_node(rejoin.clone()).await {
                Ok(response) => break response.into_inner(),
                Err(status) => failure = status,
            }
        };
    }
}

fn print(step: &DrainNodeResponse, progress: &ProgressBar, output: Output) -> anyhow::Result<()> {
    progress.set_message(format!("pods left: {}; Ctrl-C leaves the drain running", step.remaining));
    let text = || step_line(step.time, step_name(step.step()), &pod(&step.namespace, &step.pod_name), &step.message);
    progress.suspend(|| output.print(step, text))
}
