//! `podherd drain`, `drains` and `resume`.
//!
//! `drain` follows one node, or a roll in `rolling`, which can `exec` a command on each node.

mod drain_flags;
mod exec;
mod following;
mod rolling;
mod statuses;

use std::{pin::pin, time::Duration};

use clap::ArgGroup;
use futures::{StreamExt, TryStreamExt};

pub use self::statuses::{DrainsArgs, drains};
use self::{
    drain_flags::{DrainFlags, ForceFlags},
    following::{Reconnection, end_by, follow, node_name, pod, signals, spinner, step_line, step_name},
};
use super::{
    connection::{Client, ConnectionArgs},
    output::Output,
};
use crate::{
    api::{self, DrainNodeRequest, DrainNodeResponse, DrainNodesRequest, ResumeNodesRequest, switches::SwitchChanges},
    model::time::parse_duration,
};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("selection").args(["nodes", "selector", "roll"]).required(true)))]
#[command(after_help = "Examples:
  podherd drain node-7 --dry-run
  podherd drain node-7 --wait-for-tasks 2h
  podherd drain -l pool=batch --max-unavailable 2 --exec './upgrade-node \"$PODHERD_NODE\"'")]
pub struct DrainArgs {
    /// The nodes' names. Several are drained in turn, as a roll
    #[arg(value_name = "NODE", value_parser = node_name)]
    nodes: Vec<String>,
    /// Roll through the nodes that match this label selector now, such as pool=batch
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Follow the roll with this id, and never begin one
    #[arg(long, value_name = "ID")]
    roll: Option<String>,
    /// Stop the drain or the roll instead, and leave cordoned nodes so
    #[arg(long, conflicts_with_all = ["DrainFlags", "SwitchChanges", "ForceFlags", "RollFlags"])]
    cancel: bool,
    #[command(flatten)]
    options: DrainFlags,
    #[command(flatten, next_help_heading = "Pods (=false turns one off in a drain under way)")]
    switches: SwitchChanges,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    roll_flags: RollFlags,
    #[command(flatten)]
    thresholds: ForceFlags,
    #[command(flatten)]
    connection: ConnectionArgs,
    /// Give up when podherd has been out of reach for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5m")]
    #[arg(help_heading = "Connection")]
    reconnect_timeout: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rolls")]
struct RollFlags {
    /// How many of the nodes may be cordoned, unhealthy or deleted at once, such as 2 or 25% [default: 1]
    #[arg(long, value_name = "COUNT")]
    max_unavailable: Option<String>,
    /// Finish the nodes with one value of this label before the next, such as topology.kubernetes.io/zone
    #[arg(long, value_name = "LABEL")]
    by_label: Option<String>,
    /// Run this here, with sh, for each drained node, and resume the node if it succeeds
    ///
    /// The node's name is in $PODHERD_NODE. The command must return only once its work is done.
    #[arg(long, value_name = "COMMAND", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    exec: Option<String>,
    /// Go on without a replacement for a node that is deleted
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(hide_possible_values = true)]
    allow_shrink: Option<bool>,
    /// Also drain the nodes that someone else has cordoned, and lift their cordons when they are resumed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(hide_possible_values = true)]
    lift_other_cordons: Option<bool>,
    /// For long tasks: cordon this many more nodes, and give each turn to the first whose work has ended [default: 0]
    #[arg(long, value_name = "COUNT", value_parser = clap::value_parser!(i32).range(0..))]
    cordon_ahead: Option<i32>,
    /// How long the second node waits for tasks to succeed on the first; 0 for no canary [default: 10m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    canary_timeout: Option<Duration>,
    /// Tell a roll that has paused to go on
    #[arg(long)]
    unpause: bool,
    /// Print every step of each pod
    #[arg(long)]
    verbose: bool,
}

pub async fn drain(args: DrainArgs) -> anyhow::Result<()> {
    let DrainArgs { nodes, selector, roll, connection, output, roll_flags, .. } = args;
    if args.cancel {
        return statuses::cancel(&connection, output, nodes, selector, roll).await;
    }
    let mut request = drain_flags::request(&connection.cluster, args.options, args.switches, args.thresholds);
    let reconnection = Reconnection::open(&connection, args.reconnect_timeout).await?;
    let RollFlags { exec, lift_other_cordons, verbose, .. } = roll_flags;
    let of_roll = DrainNodesRequest {
        max_unavailable: roll_flags.max_unavailable.unwrap_or_default(),
        by_label: roll_flags.by_label.unwrap_or_default(),
        wait_for_resume: exec.is_some().then_some(true),
        require_resume: exec.is_some().then_some(true),
        allow_shrink: roll_flags.allow_shrink,
        lift_other_cordons,
        cordon_ahead: roll_flags.cordon_ahead,
        canary_timeout: roll_flags.canary_timeout.map(api::duration),
        unpause: roll_flags.unpause,
        ..DrainNodesRequest::with_drain_options(request.clone())
    };
    if let [node] = &nodes[..]
        && of_roll == DrainNodesRequest::with_drain_options(request.clone())
    {
        request.node.clone_from(node);
        return drain_node(request, reconnection, output).await;
    }
    let label_selector = selector.unwrap_or_default();
    let request = DrainNodesRequest { nodes, label_selector, roll_id: roll.unwrap_or_default(), ..of_roll };
    let lift_other_cordons = lift_other_cordons == Some(true);
    let exec = exec.map(|command| exec::NodeCommand { command, lift_other_cordons });
    rolling::roll(request, exec, reconnection, output, verbose).await
}

async fn drain_node(request: DrainNodeRequest, reconnection: Reconnection<'_>, output: Output) -> anyhow::Result<()> {
    let call = |mut client: Client, request| async move { client.drain_node(request).await };
    let bare = DrainNodeRequest { cluster: request.cluster.clone(), node: request.node.clone(), ..Default::default() };
    let rejoin = |step: &DrainNodeResponse| {
        (!step.drain_id.is_empty()).then(|| DrainNodeRequest { drain_id: step.drain_id.clone(), ..bare.clone() })
    };
    let mut signals = pin!(signals(!request.dry_run)?);
    let mut steps = pin!(follow("the drain", request, call, rejoin, reconnection));
    let progress = spinner(output);
    let mut goes_on = "may have begun";
    loop {
        let step = tokio::select! {
            Some(signal) = signals.next() => {
                progress.finish_and_clear();
                let node = &bare.node;
                return end_by(signal, &format!("The drain of {node} {goes_on}; to stop it: podherd drain {node} --cancel"));
            }
            step = steps.try_next() => step?,
        };
        let Some(step) = step else { return Ok(()) };
        goes_on = "goes on";
        progress.set_message(format!("pods left: {}; Ctrl-C leaves the drain running", step.remaining));
        let text =
            || step_line(step.time, step_name(step.step()), &pod(&step.namespace, &step.pod_name), &step.message);
        progress.suspend(|| output.print(&step, text))?;
    }
}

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
