//! `podherd shutdown-sidecar`.

use super::{
    connection::ConnectionArgs,
    output::{self, Output, printable},
};
use crate::api::{ShutdownSidecarRequest, ShutdownSidecarResponse};

#[derive(clap::Args)]
pub struct SidecarArgs {
    /// The pod's name
    #[arg(value_name = "POD")]
    pod_name: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// Act only if the pod has this UID
    #[arg(long)]
    uid: Option<String>,
    /// Stop only this sidecar; may be repeated
    #[arg(short, long = "container", value_name = "NAME")]
    containers: Vec<String>,
    /// First give sidecars that may hold the task's data, such as log shippers, time to end by themselves
    #[arg(long)]
    let_flush: bool,
    /// Say what would be done, and do nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn run(args: SidecarArgs) -> anyhow::Result<()> {
    let SidecarArgs { pod_name, namespace, uid, containers, let_flush, dry_run, connection, output } = args;
    let namespace = connection.namespace_to_change(namespace, false)?;
    let mut client = connection.open().await?;
    let (cluster, uid) = (connection.cluster, uid.unwrap_or_default());
    let request = ShutdownSidecarRequest { cluster, namespace, pod_name, uid, containers, let_flush, dry_run };
    let mut steps = client.shutdown_sidecar(request).await?.into_inner();
    while let Some(step) = steps.message().await? {
        output.print(&step, || line(&step))?;
    }
    Ok(())
}

fn line(step: &ShutdownSidecarResponse) -> String {
    let kind = step.step().as_str_name().trim_start_matches("SIDECAR_STEP_");
    let separator = if step.container.is_empty() { "" } else { ": " };
    let text = format!("{}{separator}{}", step.container, step.message);
    format!("{}  {kind:<10} {}\n", output::time(step.time), printable(&text))
}
