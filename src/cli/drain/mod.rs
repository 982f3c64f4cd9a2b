//! `podherd drain`, `drains` and `resume`.
//!
//! `drain` follows one `node`, or a `pool` for which it can also `exec` a command on each node.

mod exec;
mod flag_names;
mod lines;
mod list;
mod node;
mod options;
mod pool;
mod reconnect;
mod resume;

use std::time::Duration;

use clap::ArgGroup;

use self::{
    flag_names::name_flags_in_error,
    options::{Options, Thresholds},
    reconnect::Reconnection,
};
pub use self::{
    list::{DrainsArgs, drains},
    resume::{ResumeArgs, resume},
};
use super::{connection::Connection, output::Output};
use crate::{api::DrainNodesRequest, model::time::parse_duration};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("selection").args(["nodes", "selector", "roll"]).required(true)))]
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
    #[arg(long, conflicts_with_all = ["Options", "Thresholds", "RollFlags"])]
    cancel: bool,
    /// Give up when podherd has been out of reach for this long
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, default_value = "5m")]
    reconnect_timeout: Duration,
    #[command(flatten)]
    options: Options,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    roll_flags: RollFlags,
    #[command(flatten)]
    thresholds: Thresholds,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Rolls")]
struct RollFlags {
    /// How many of the nodes may be cordoned or unhealthy at once, such as 2 or 25% [default: 1]
    #[arg(long, value_name = "COUNT")]
    max_unavailable: Option<String>,
    /// Finish the nodes with one value of this label before the next, such as topology.kubernetes.io/zone
    #[arg(long, value_name = "LABEL")]
    by_label: Option<String>,
    /// Run this here, with sh, for each drained node, and resume the node if it succeeds
    ///
    /// The node's name is in $PODHERD_NODE. The command must return only once its work is done.
    /// Example: --exec './upgrade-node "$PODHERD_NODE"'
    #[arg(long, value_name = "COMMAND", value_parser = clap::builder::NonEmptyStringValueParser::new())]
    exec: Option<String>,
    /// After the command, also lift a cordon that podherd did not set
    #[arg(long, requires = "exec")]
    lift_other_cordons: bool,
}

pub async fn drain(args: DrainArgs) -> anyhow::Result<()> {
    let DrainArgs { nodes, selector, roll, connection, output, roll_flags, .. } = args;
    let result = if args.cancel {
        list::cancel(&connection, output, nodes, selector, roll).await
    } else {
        let mut request = options::request(&connection.cluster, args.options, args.thresholds);
        let reconnection = Reconnection::new(&connection, args.reconnect_timeout);
        let RollFlags { max_unavailable, by_label, exec, lift_other_cordons } = roll_flags;
        if let [node] = &nodes[..]
            && max_unavailable.is_none()
            && by_label.is_none()
            && exec.is_none()
        {
            request.node.clone_from(node);
            node::drain(request, reconnection, output).await
        } else {
            let request = DrainNodesRequest {
                nodes,
                label_selector: selector.unwrap_or_default(),
                roll_id: roll.unwrap_or_default(),
                max_unavailable: max_unavailable.unwrap_or_default(),
                by_label: by_label.unwrap_or_default(),
                wait_for_resume: exec.is_some().then_some(true),
                require_resume: exec.is_some().then_some(true),
                ..DrainNodesRequest::with_drain_options(request)
            };
            let exec = exec.map(|command| exec::Exec { command, lift_other_cordons });
            pool::roll(request, exec, reconnection, output).await
        }
    };
    result.map_err(|error| error.downcast().map_or_else(|other| other, |status| name_flags_in_error(status).into()))
}

/// Also takes `node/NAME`, as `kubectl get nodes -o name` prints it.
fn node_name(text: &str) -> Result<String, String> {
    match text.split_once('/') {
        None => Ok(text.into()),
        Some(("node" | "nodes" | "no", name)) => Ok(name.into()),
        Some(_) => Err("it is neither a node's name nor node/NAME".into()),
    }
}
