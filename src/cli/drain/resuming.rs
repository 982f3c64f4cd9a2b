//! `podherd resume`.

use std::time::Duration;

use clap::ArgGroup;

use super::following::{node_name, spinner, step_line};
use crate::{
    api::{self, ResumeNodesRequest},
    cli::{connection::ConnectionArgs, output::Output},
    model::time::parse_duration,
};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("selection").args(["nodes", "selector"]).required(true).multiple(true)))]
pub struct ResumeArgs {
    /// The nodes' names
    #[arg(value_name = "NODE", value_parser = node_name)]
    nodes: Vec<String>,
    /// A label selector, such as pool=batch
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Also wait until this many of the selected nodes are healthy
    #[arg(long, value_name = "COUNT", default_value_t = 0, hide_default_value = true)]
    min_nodes: i32,
    /// Give up after this long [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Also lift cordons that podherd did not set
    #[arg(long)]
    lift_other_cordons: bool,
    /// Say what would be done, and change nothing
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn resume(args: ResumeArgs) -> anyhow::Result<()> {
    let mut client = args.connection.open().await?;
    let request = ResumeNodesRequest {
        cluster: args.connection.cluster,
        nodes: args.nodes,
        label_selector: args.selector.unwrap_or_default(),
        min_nodes: args.min_nodes,
        timeout: args.timeout.map(api::duration),
        dry_run: args.dry_run,
        lift_other_cordons: args.lift_other_cordons,
    };
    let mut steps = client.resume_nodes(request).await?.into_inner();
    let progress = spinner(args.output);
    while let Some(step) = steps.message().await? {
        progress.set_message(format!("nodes ready: {} of {}", step.ready, step.wanted));
        let kind = step.step().as_str_name().trim_start_matches("RESUME_STEP_");
        progress.suspend(|| args.output.print(&step, || step_line(step.time, kind, &step.node, &step.message)))?;
    }
    Ok(())
}
