//! `podherd watch`.

use std::time::Duration;

use tonic::Code;

use super::{
    connection::{ConnectionArgs, cause_of_break},
    output::{self, Output, printable},
    views,
};
use crate::api::{watch_task_states_response::Event, *};

#[derive(clap::Args)]
pub struct WatchArgs {
    /// Only this namespace; may be repeated [default: the context's, or else all]
    #[arg(short, long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// All namespaces, whatever the context's is
    #[arg(short = 'A', long, conflicts_with = "namespaces")]
    all_namespaces: bool,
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
    connection: ConnectionArgs,
    #[command(flatten)]
    output: Output,
}

pub async fn run(mut args: WatchArgs) -> anyhow::Result<()> {
    if args.namespaces.is_empty() {
        args.namespaces.extend(args.connection.namespace(None, args.all_namespaces)?);
    }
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
    let mut liveness = Liveness::default();
    let mut stream = client.watch_task_states(request.clone()).await?.into_inner();
    loop {
        let broken = match stream.message().await {
            Ok(Some(message)) => {
                args.output
                    .print(&message, || message.event.as_ref().map(|event| liveness.line(event)).unwrap_or_default())?;
                request.resume_token = message.resume_token;
                continue;
            }
            Ok(None) => "the server ended the stream".into(),
            // The token may have expired while the stream ran, and its file may hold a new one.
            Err(status) if is_passing(&status) || status.code() == Code::Unauthenticated => {
                cause_of_break(&status).to_owned()
            }
            Err(status) => return Err(status.into()),
        };
        eprintln!("podherd: {}; reconnecting", printable(&broken));
        let mut reported = String::new();
        stream = loop {
            tokio::time::sleep(Duration::from_secs(1)).await;
            match client.watch_task_states(request.clone()).await {
                Err(status) if is_passing(&status) => {
                    if reported != status.message() {
                        eprintln!("podherd: {}; still reconnecting", printable(status.message()));
                        reported = status.message().into();
                    }
                }
                other => break other?.into_inner(),
            }
        };
    }
}

/// A connection that breaks shows as any of these.
pub fn is_passing(status: &tonic::Status) -> bool {
    matches!(status.code(), Code::Unavailable | Code::Unknown | Code::Internal | Code::Cancelled)
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Liveness {
    #[default]
    Live,
    Stale,
    StoreDown,
}

impl Liveness {
    /// The event as a line. A heartbeat gives one only where the liveness changes.
    fn line(&mut self, event: &Event) -> String {
        let line = match event {
            Event::Task(task) => {
                let [namespace, pod, state, reason, exit_code, ..] = views::task_row(task, jiff::Timestamp::now());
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
                if liveness == *self {
                    return String::new();
                }
                *self = liveness;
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
