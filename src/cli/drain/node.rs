//! Draining one node.

use anyhow::ensure;
use indicatif::ProgressBar;
use tonic::Status;

use super::{
    lines::{pod, spinner, step_line, step_name},
    reconnect::{Reconnection, out_of_reach},
};
use crate::{
    api::{DrainNodeRequest, DrainNodeResponse, GetServerInfoRequest},
    cli::{
        connection::{Client, is_from_transport},
        output::Output,
    },
};

pub async fn drain(
    request: DrainNodeRequest,
    mut reconnection: Reconnection<'_>,
    output: Output,
) -> anyhow::Result<()> {
    let mut client = reconnection.connection.open().await?;
    if !request.policies.is_empty() || request.keep_local_data == Some(true) {
        require_policies(&mut client, &request.cluster).await?;
    }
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

/// An older podherd would ignore these options, and evict what they protect. They came with rolls and their limits.
async fn require_policies(client: &mut Client, cluster: &str) -> anyhow::Result<()> {
    let info = client.get_server_info(GetServerInfoRequest { cluster: cluster.into() }).await?.into_inner();
    ensure!(info.limits.contains_key("roll_starts"), "this podherd is too old for --policy and --keep-local-data");
    Ok(())
}

fn print(step: &DrainNodeResponse, progress: &ProgressBar, output: Output) -> anyhow::Result<()> {
    progress.set_message(format!("pods left: {}; Ctrl-C leaves the drain running", step.remaining));
    let text = || step_line(step.time, step_name(step.step()), &pod(&step.namespace, &step.pod_name), &step.message);
    progress.suspend(|| output.print(step, text))
}
