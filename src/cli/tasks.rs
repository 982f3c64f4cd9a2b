//! `podherd watch`, `get` and `kill`.

use std::time::Duration;

use clap::ArgGroup;
use tonic::Code;

use super::{
    connection::Connection,
    output::{self, Output, printable, table},
    task_view,
};
use crate::{
    api::{self, watch_task_states_response::Event, *},
    model::time::parse_duration,
};

#[derive(clap::Args)]
pub struct WatchArgs {
    /// Only this namespace; may be repeated
    #[arg(short, long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// A label selector, such as app=etl
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,
    /// Only this profile; may be repeated
    #[arg(long = "profile", value_name = "NAME")]
    profiles: Vec<String>,
    /// Only this key; may be repeated
    #[arg(long = "key", value_name = "KEY")]
    keys: Vec<String>,
    /// Report this key as missing if it gets no pod; may be repeated
    #[arg(long = "expect", value_name = "KEY")]
    expected_keys: Vec<String>,
    /// Continue from a token that `-o json` printed
    #[arg(long, value_name = "TOKEN", default_value = "", hide_default_value = true)]
    resume_token: String,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

/// Names a task.
#[derive(clap::Args)]
struct Target {
    /// The pod's name
    #[arg(value_name = "POD")]
    pod_name: Option<String>,
    /// The pod's UID
    #[arg(long)]
    uid: Option<String>,
    /// The scheduler's key
    #[arg(long)]
    key: Option<String>,
    /// The task's namespace
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// The task's profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
}

impl Target {
    fn into_request(self, cluster: String) -> GetTaskRequest {
        let [pod_name, uid, key, namespace, profile] =
            [self.pod_name, self.uid, self.key, self.namespace, self.profile].map(Option::unwrap_or_default);
        GetTaskRequest { cluster, namespace, uid, key, pod_name, profile }
    }
}

#[derive(clap::Args)]
pub struct GetArgs {
    #[command(flatten)]
    target: Target,
    /// List the tasks that match a label selector
    #[arg(short = 'l', long, conflicts_with_all = ["pod_name", "uid", "key"])]
    selector: Option<String>,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Args)]
#[command(group(ArgGroup::new("task").args(["pod_name", "uid", "key"]).required(true).multiple(true)))]
pub struct KillArgs {
    #[command(flatten)]
    target: Target,
    /// The time from SIGTERM to SIGKILL, such as 10s [default: the pod's own]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    grace_period: Option<Duration>,
    /// Why, for the task's message
    #[arg(long, default_value = "", hide_default_value = true)]
    reason: String,
    #[command(flatten)]
    connection: Connection,
    #[command(flatten)]
    output: Output,
}

pub async fn watch(args: WatchArgs) -> anyhow::Result<()> {
    let mut client = args.connection.open().await?;
    let mut request = WatchTaskStatesRequest {
        cluster: args.connection.cluster,
        namespaces: args.namespaces,
        label_selector: args.selector,
        profiles: args.profiles,
        keys: args.keys,
        expected_keys: args.expected_keys,
        resume_token: args.resume_token,
    };
    let mut view = WatchView::default();
    let mut stream = client.watch_task_states(request.clone()).await?.into_inner();
    loop {
        let broken = match stream.message().await {
            Ok(Some(message)) => {
                args.output
                    .print(&message, || message.event.as_ref().map(|event| view.line(event)).unwrap_or_default())?;
                request.resume_token = message.resume_token;
                continue;
            }
            Ok(None) => "the server ended the stream".into(),
            // A token that expired under the stream may have a successor in its file.
            Err(status) if is_passing(&status) || status.code() == Code::Unauthenticated => status.message().to_owned(),
            Err(status) => return Err(status.into()),
        };
        eprintln!("podherd: {}; reconnecting", printable(&broken));
        stream = loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            match client.watch_task_states(request.clone()).await {
                Err(status) if is_passing(&status) => {}
                other => break other?.into_inner(),
            }
        };
    }
}

/// A connection that breaks shows as any of these.
fn is_passing(status: &tonic::Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled)
}

#[derive(Default)]
struct WatchView {
    liveness: Liveness,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Liveness {
    #[default]
    Live,
    Stale,
    StoreDown,
}

impl WatchView {
    fn line(&mut self, event: &Event) -> String {
        let line = match event {
            Event::Task(task) => {
                let [namespace, pod, state, reason, exit_code, _] = task_view::row(task);
                let exit_code = if exit_code.is_empty() { exit_code } else { format!(", exit {exit_code}") };
                let deleted = if task.pod_deleted { ", pod deleted" } else { "" };
                format!("{state:<12} {namespace}/{pod}  {reason}{exit_code}{deleted}")
            }
            Event::Removed(task) => {
                format!("{:<12} {}/{}  it left the selector", "removed", task.namespace, task.pod_name)
            }
            Event::Missing(missing) => format!("{:<12} {}", "missing", missing.key),
            Event::Synced(_) => "synced".into(),
            Event::Reset(reset) => format!("{:<12} {}", "reset", reset.reason),
            Event::Heartbeat(beat) => {
                let (liveness, line) = describe_heartbeat(beat);
                if liveness == self.liveness {
                    return String::new();
                }
                self.liveness = liveness;
                line
            }
        };
        format!("{:.0}  {}\n", jiff::Timestamp::now(), printable(line.trim_end()))
    }
}

fn describe_heartbeat(beat: &Heartbeat) -> (Liveness, String) {
    if beat.live {
        (Liveness::Live, "live".into())
    } else if beat.store_down_since.is_some() {
        let since = output::time(beat.store_down_since);
        (Liveness::StoreDown, format!("{:<12} verdicts wait for podherd's store, which is down since {since}", "stale"))
    } else {
        let since = output::time(beat.stale_since);
        (Liveness::Stale, format!("{:<12} nothing from the API server since {since}", "stale"))
    }
}

pub async fn get(args: GetArgs) -> anyhow::Result<()> {
    let GetArgs { target, selector, connection, output } = args;
    let mut client = connection.open().await?;
    if target.pod_name.is_some() || target.uid.is_some() || target.key.is_some() {
        let found = client.get_task(target.into_request(connection.cluster)).await?.into_inner();
        return output
            .print(&found, || found.task.iter().map(|task| task_view::details(task, &found.events)).collect());
    }
    let mut request = ListTasksRequest {
        cluster: connection.cluster,
        namespaces: Vec::from_iter(target.namespace),
        profiles: Vec::from_iter(target.profile),
        label_selector: selector.unwrap_or_default(),
        ..ListTasksRequest::default()
    };
    let mut rows = Vec::new();
    loop {
        let page = client.list_tasks(request.clone()).await?.into_inner();
        for task in &page.tasks {
            output.print(task, String::new)?;
            rows.push(task_view::row(task));
        }
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() {
            break;
        }
    }
    if output.is_json() {
        return Ok(());
    }
    rows.sort();
    output::print(&table("", [task_view::COLUMNS.map(String::from)].into_iter().chain(rows)))
}

pub async fn kill(args: KillArgs) -> anyhow::Result<()> {
    let mut client = args.connection.open().await?;
    let GetTaskRequest { cluster, namespace, uid, key, pod_name, profile } =
        args.target.into_request(args.connection.cluster);
    let grace_period = args.grace_period.map(api::duration);
    let request =
        KillTaskRequest { cluster, namespace, uid, key, pod_name, profile, grace_period, reason: args.reason };
    let killed = client.kill_task(request).await?.into_inner();
    args.output.print(&killed, || killed.task.iter().map(|task| task_view::details(task, &[])).collect())
}
