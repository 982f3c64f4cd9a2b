//! `podherd watch`.

use std::{collections::HashSet, time::Duration};

use anyhow::{bail, ensure};
use futures::{StreamExt, TryStreamExt, stream::BoxStream};
use jiff::Timestamp;
use tonic::{Code, Status};

use super::{
    connection::{Client, ConnectionArgs, cause_of_break},
    cron_jobs,
    filters::Filters,
    output::{self, Output, printable},
    target::{Named, TargetArgs},
    views,
};
use crate::{
    api::{watch_job_states_response::Event as JobEvent, watch_task_states_response::Event, *},
    model::{Text, Uid},
    search::{Criteria, Facts},
    work::{Kind, Snapshot},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  podherd watch --state failed,killed,lost
  podherd watch job/ --stuck
  podherd watch -n etl cronjob/nightly")]
pub struct WatchArgs {
    /// A pod's name or node/NAME for tasks; job/, job/NAME or cronjob/NAME for Jobs [default: all tasks]
    #[arg(value_name = "WHAT")]
    what: Option<String>,
    /// Only this namespace; may be repeated [default: the context's, or else all]
    #[arg(short, long = "namespace", value_name = "NAME")]
    namespaces: Vec<String>,
    /// All namespaces, whatever the context's is
    #[arg(short = 'A', long, conflicts_with = "namespaces")]
    all_namespaces: bool,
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
    filters: Filters,
    #[command(flatten)]
    connection: ConnectionArgs,
    #[command(flatten)]
    output: Output,
}

/// A message of either watch.
enum Message {
    OfTasks(Box<WatchTaskStatesResponse>),
    OfJobs(Box<WatchJobStatesResponse>),
}

pub async fn run(mut args: WatchArgs) -> anyhow::Result<()> {
    if args.namespaces.is_empty() {
        args.namespaces.extend(args.connection.namespace(None, args.all_namespaces)?);
    }
    let mut selection = Selection { criteria: criteria(&args)?, shown: HashSet::new() };
    let mut client = args.connection.open().await?;
    if let Some(name) = selection.criteria.cron_jobs.iter().next() {
        let (cluster, namespaces) = (args.connection.cluster.clone(), args.namespaces.clone());
        let runs = ListJobsRequest { cluster, namespaces, cron_job: name.to_string(), ..Default::default() };
        cron_jobs::check_before_watching(&mut client, &runs).await?;
    }
    let mut liveness = Liveness::default();
    let mut stream = open(&mut client, &args, &selection.criteria).await?;
    loop {
        let broken = match stream.try_next().await {
            Ok(Some(Message::OfTasks(mut message))) => {
                args.resume_token.clone_from(&message.resume_token);
                message.event = message.event.take().and_then(|event| selection.of_tasks(event));
                if let Some(event) = &message.event {
                    args.output.print(&*message, || liveness.line(event))?;
                }
                continue;
            }
            Ok(Some(Message::OfJobs(mut message))) => {
                args.resume_token.clone_from(&message.resume_token);
                message.event = message.event.take().and_then(|event| selection.of_jobs(event));
                if let Some(event) = &message.event {
                    args.output.print(&*message, || liveness.line_of_jobs(event))?;
                }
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
            match open(&mut client, &args, &selection.criteria).await {
                Err(status) if is_passing(&status) => {
                    if reported != status.message() {
                        eprintln!("podherd: {}; still reconnecting", printable(status.message()));
                        reported = status.message().into();
                    }
                }
                other => break other?,
            }
        };
    }
}

/// The filters that the server's watch does not have, and the kind to watch.
fn criteria(args: &WatchArgs) -> anyhow::Result<Criteria> {
    let mut criteria = args.filters.criteria();
    ensure!(criteria.ended.as_ref().is_none_or(|period| !period.is_empty()), "--until lies before --since");
    let target = TargetArgs { pod_name: args.what.clone(), ..TargetArgs::default() };
    let named = target.read("")?;
    if matches!(named, Named::Jobs | Named::Job(_) | Named::CronJob(_)) {
        let lists = [&args.profiles, &args.keys, &args.expected_keys, &args.filters.nodes];
        ensure!(lists.iter().all(|list| list.is_empty()), "--profile, --key, --expect and --node are for tasks");
        criteria.kind = Kind::Job;
    }
    match named {
        Named::Nothing | Named::Jobs => {}
        Named::Task(task) => criteria.pod_names.extend([Text::from(task.pod_name)]),
        Named::Job(job) => criteria.pod_names.extend([Text::from(job.name)]),
        Named::Node(node) => criteria.nodes.extend([Text::from(node)]),
        Named::CronJob(runs) => criteria.cron_jobs.extend([Text::from(runs.cron_job)]),
        Named::CronJobs => bail!("name the CronJob, as in cronjob/nightly, or watch all Jobs with job/"),
    }
    Ok(criteria)
}

async fn open(
    client: &mut Client,
    args: &WatchArgs,
    criteria: &Criteria,
) -> Result<BoxStream<'static, Result<Message, Status>>, Status> {
    let cluster = args.connection.cluster.clone();
    let namespaces = args.namespaces.clone();
    let label_selector = args.filters.selector.clone().unwrap_or_default();
    let resume_token = args.resume_token.clone();
    if criteria.kind == Kind::Job {
        let names = criteria.pod_names.iter().map(ToString::to_string).collect();
        let request =
            WatchJobStatesRequest { cluster, namespaces, label_selector, names, resume_token, allow_batches: false };
        let stream = client.watch_job_states(request).await?.into_inner();
        return Ok(stream.map_ok(|message| Message::OfJobs(message.into())).boxed());
    }
    let request = WatchTaskStatesRequest {
        cluster,
        namespaces,
        label_selector,
        profiles: args.profiles.clone(),
        keys: args.keys.clone(),
        expected_keys: args.expected_keys.clone(),
        resume_token,
        allow_batches: false,
    };
    let stream = client.watch_task_states(request).await?.into_inner();
    Ok(stream.map_ok(|message| Message::OfTasks(message.into())).boxed())
}

/// Passes on what matches. What was shown unfinished and no longer matches is `removed`, as with a selector.
struct Selection {
    criteria: Criteria,
    shown: HashSet<Uid>,
}

impl Selection {
    fn of_tasks(&mut self, event: Event) -> Option<Event> {
        match event {
            Event::Task(task) if self.shows(|| Snapshot::from_task(task.clone())) => Some(Event::Task(task)),
            Event::Task(Task { uid, namespace, pod_name, key, .. }) => {
                self.shown.remove(&*uid).then_some(Event::Removed(Removed { uid, namespace, pod_name, key }))
            }
            Event::Removed(removed) => {
                self.shown.remove(&*removed.uid);
                Some(Event::Removed(removed))
            }
            other => Some(other),
        }
    }

    fn of_jobs(&mut self, event: JobEvent) -> Option<JobEvent> {
        match event {
            JobEvent::Job(job) if self.shows(|| Snapshot::from_job(job.clone())) => Some(JobEvent::Job(job)),
            JobEvent::Job(Job { uid, namespace, name, .. }) => {
                self.shown.remove(&*uid).then_some(JobEvent::Removed(RemovedJob { uid, namespace, name }))
            }
            JobEvent::Removed(removed) => {
                self.shown.remove(&*removed.uid);
                Some(JobEvent::Removed(removed))
            }
            other => Some(other),
        }
    }

    fn shows(&mut self, snapshot: impl FnOnce() -> Snapshot) -> bool {
        if self.criteria.passes_all() {
            return true;
        }
        let work = snapshot();
        let matches = self.criteria.matches(&Facts::of(&work));
        if matches && work.state.is_terminal() {
            self.shown.remove(&work.uid);
        } else if matches {
            self.shown.insert(work.uid.clone());
        }
        matches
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
                let [namespace, pod, state, reason, exit_code, ..] = views::task_row(task, Timestamp::now());
                let deleted = if task.pod_deleted { ", pod deleted" } else { "" };
                format!("{state:<12} {namespace}/{pod}  {reason}{}{deleted}", exit_note(&exit_code))
            }
            Event::Removed(task) => {
                format!("{:<12} {}/{}  it no longer matches", "removed", task.namespace, task.pod_name)
            }
            Event::Missing(missing) => format!("{:<12} {}", "missing", missing.key),
            // This command does not ask for batches, so that each line has its own token.
            Event::Batch(_) => return String::new(),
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
        timed(&line)
    }

    fn line_of_jobs(&mut self, event: &JobEvent) -> String {
        let as_for_tasks = match event {
            JobEvent::Job(job) => {
                let [namespace, name, state, reason, exit_code, _, pods, ..] = views::job_row(job, Timestamp::now());
                let deleted = if job.job_deleted { ", Job deleted" } else { "" };
                let note = format!("{reason}{}{deleted} ({pods})", exit_note(&exit_code));
                return timed(&format!("{state:<12} {namespace}/job/{name}  {}", note.trim_start()));
            }
            JobEvent::Removed(job) => {
                let pod_name = format!("job/{}", job.name);
                Event::Removed(Removed { namespace: job.namespace.clone(), pod_name, ..Removed::default() })
            }
            JobEvent::Batch(_) => return String::new(),
            JobEvent::Synced(synced) => Event::Synced(*synced),
            JobEvent::Reset(reset) => Event::Reset(reset.clone()),
            JobEvent::Heartbeat(beat) => Event::Heartbeat(*beat),
        };
        self.line(&as_for_tasks)
    }
}

fn exit_note(code: &str) -> String {
    if code.is_empty() { String::new() } else { format!(", exit {code}") }
}

fn timed(line: &str) -> String {
    format!("{:.0}  {}\n", Timestamp::now(), printable(line.trim_end()))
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
