//! `podherd drain`, `drains` and `resume`.

use std::time::Duration;

use clap::ArgGroup;
use indicatif::{ProgressBar, ProgressStyle};
use tonic::Status;

use super::{
    connection::Connection,
    output::{self, Output, printable, table},
};
use crate::{
    api::{self, *},
    model::time::parse_duration,
};

#[derive(clap::Args)]
pub struct DrainArgs {
    /// The node's name
    node: String,
    /// Stop the node's drain instead, and leave the node cordoned
    #[arg(long, conflicts_with_all = ["Options", "Thresholds"])]
    cancel: bool,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    thresholds: Thresholds,
}

// A switch takes `=false` as well, which turns it off on a drain that is under way.
#[derive(clap::Args)]
struct Options {
    /// Give the plan, pod by pod, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Evict tasks that still run this long after the drain's start [default: wait for them]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait_for_tasks: Option<Duration>,
    /// Give up this long after the drain's start [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Also evict pods that are not tasks and have no controller
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    evict_unmanaged: Option<bool>,
    /// Treat pods marked do-not-disrupt, wait-completed or not safe to evict like any other
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    override_markers: Option<bool>,
    /// Honour the cluster autoscaler's safe-to-evict annotation
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    honor_safe_to_evict: Option<bool>,
    /// Also wait for the pods' volumes to detach
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    wait_for_volumes: Option<bool>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Staged force")]
#[group(requires = "override_budgets")]
struct Thresholds {
    /// Delete pods that a disruption budget blocks, one at a time, once all of the following hold
    #[arg(long)]
    override_budgets: bool,
    /// The drain is older than this [default: 6h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    force_grace_period: Option<Duration>,
    /// The last forced deletion is older than this [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    force_interval: Option<Duration>,
    /// The pod is older than this [default: 72h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_pod_age: Option<Duration>,
    /// Every ready pod under the same budgets is older than this [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_ready_sibling_age: Option<Duration>,
    /// Every unready pod under the same budgets is older than this [default: 6h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_unready_sibling_age: Option<Duration>,
}

#[derive(clap::Args)]
pub struct DrainsArgs {
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("selection").args(["nodes", "selector"]).required(true).multiple(true)))]
pub struct ResumeArgs {
    /// The nodes' names
    #[arg(value_name = "NODE")]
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
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

pub async fn drain(args: DrainArgs) -> anyhow::Result<()> {
    let mut client = args.connection.open().await?;
    let DrainArgs { node, options, thresholds, output, .. } = args;
    let cluster = args.connection.cluster;
    if args.cancel {
        let response = client.cancel_drain(CancelDrainRequest { cluster, node }).await?.into_inner();
        return output.print(&response, || drains_table(response.drain.as_slice()));
    }
    let request = DrainNodeRequest {
        cluster,
        node,
        dry_run: options.dry_run,
        wait_for_tasks: options.wait_for_tasks.map(api::duration),
        timeout: options.timeout.map(api::duration),
        evict_unmanaged: options.evict_unmanaged,
        override_budgets: thresholds.override_budgets.then(|| OverrideBudgets {
            grace_period: thresholds.force_grace_period.map(api::duration),
            interval: thresholds.force_interval.map(api::duration),
            min_pod_age: thresholds.min_pod_age.map(api::duration),
            min_ready_sibling_age: thresholds.min_ready_sibling_age.map(api::duration),
            min_unready_sibling_age: thresholds.min_unready_sibling_age.map(api::duration),
        }),
        override_markers: options.override_markers,
        honor_safe_to_evict: options.honor_safe_to_evict,
        wait_for_volumes: options.wait_for_volumes,
    };
    let mut steps = client.drain_node(request).await?.into_inner();
    let progress = spinner(output);
    while let Some(step) = steps.message().await.map_err(explain_break)? {
        progress.set_message(format!("pods left: {}; Ctrl-C leaves the drain running", step.remaining));
        let kind = step.step().as_str_name().trim_start_matches("DRAIN_STEP_");
        let text = || step_line(step.time, kind, &pod(&step.namespace, &step.pod_name), &step.message);
        progress.suspend(|| output.print(&step, text))?;
    }
    Ok(())
}

/// Calling again is left to the user, since it would start a drain anew that was cancelled meanwhile.
fn explain_break(status: Status) -> Status {
    let is_from_transport = std::error::Error::source(&status).is_some();
    if !is_from_transport {
        return status;
    }
    Status::unavailable("the connection to podherd broke, and the drain goes on; run this again to follow it")
}

pub async fn drains(args: DrainsArgs) -> anyhow::Result<()> {
    let mut client = args.connection.open().await?;
    let response = client.list_drains(ListDrainsRequest { cluster: args.connection.cluster }).await?.into_inner();
    if response.drains.is_empty() && !args.output.is_json() {
        return output::print("No node has a drain.\n");
    }
    args.output.print(&response, || drains_table(&response.drains))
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

/// A status line under the steps. It shows on a terminal only, and is cleared when dropped.
fn spinner(output: Output) -> ProgressBar {
    if output.is_json() {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{spinner} {elapsed} {wide_msg}");
    let spinner = ProgressBar::new_spinner().with_style(style.unwrap_or_else(|_| ProgressStyle::default_spinner()));
    spinner.enable_steady_tick(Duration::from_millis(120));
    spinner
}

fn step_line(time: Option<prost_types::Timestamp>, kind: &str, subject: &str, message: &str) -> String {
    let separator = if subject.is_empty() { "" } else { ": " };
    format!("{}  {kind:<10}  {}{separator}{}\n", output::time(time), printable(subject), printable(message))
}

fn pod(namespace: &str, name: &str) -> String {
    if name.is_empty() { String::new() } else { format!("{namespace}/{name}") }
}

/// Each drain's row, with what holds it underneath.
fn drains_table(drains: &[Drain]) -> String {
    let row = |drain: &Drain| {
        let state = drain.state().as_str_name().trim_start_matches("DRAIN_STATE_");
        [drain.node.clone(), state.into(), output::time(drain.start_time), drain.remaining.to_string()]
    };
    let header = ["NODE", "STATE", "STARTED", "PODS LEFT"].map(String::from);
    let rows = table("", std::iter::once(header).chain(drains.iter().map(row)));
    let holds = drains.iter().map(|drain| {
        let row = |hold: &DrainHold| [hold.reason.clone(), pod(&hold.namespace, &hold.pod_name), hold.message.clone()];
        table("  ", drain.holds.iter().map(row))
    });
    let under = std::iter::once(String::new()).chain(holds);
    rows.lines().zip(under).map(|(row, holds)| format!("{row}\n{holds}")).collect()
}
