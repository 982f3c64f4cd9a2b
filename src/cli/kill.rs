//! `podherd kill`.

use std::time::Duration;

use anyhow::ensure;
use clap::ArgGroup;

use super::{
    connection::ConnectionArgs,
    output::{Output, printable},
    target::{Named, TargetArgs},
    views,
};
use crate::{
    api::{self, *},
    model::time::parse_duration,
};

#[derive(clap::Args)]
#[command(group(ArgGroup::new("task").args(["pod_name", "uid", "key"]).required(true).multiple(true)))]
pub struct KillArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// The time from SIGTERM to SIGKILL, such as 10s [default: the pod's own]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    grace_period: Option<Duration>,
    /// Why, for the message of the task or the Job
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn run(mut args: KillArgs) -> anyhow::Result<()> {
    // A UID is of one object. A name is of one in each namespace.
    if args.target.uid.is_none() {
        args.target.namespace =
            Some(args.connection.namespace_to_change(args.target.namespace, args.target.all_namespaces)?);
    }
    let KillArgs { target, grace_period, reason, connection, output } = args;
    match target.read(&connection.cluster)? {
        Named::Task(GetTaskRequest { cluster, namespace, uid, key, pod_name, profile }) => {
            let grace_period = grace_period.map(api::duration);
            let request = KillTaskRequest { cluster, namespace, uid, key, pod_name, profile, grace_period, reason };
            let killed = connection.open().await?.kill_task(request).await?.into_inner();
            if !killed.warning.is_empty() {
                eprintln!("podherd: {}", printable(&killed.warning));
            }
            output.print(&killed, || killed.task.iter().map(|task| views::task_details(task, &[])).collect())
        }
        Named::Job(GetJobRequest { cluster, namespace, name, uid }) => {
            ensure!(grace_period.is_none(), "--grace-period is for a pod; the pods of a Job each get their own");
            let request = KillJobRequest { cluster, namespace, name, uid, reason };
            let killed = connection.open().await?.kill_job(request).await?.into_inner();
            output.print(&killed, || killed.job.iter().map(|job| views::job_details(job, &[])).collect())
        }
        other => Err(other.not_one()),
    }
}
