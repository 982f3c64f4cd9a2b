//! `podherd get`.

use std::time::Duration;

use anyhow::{Context, bail, ensure};
use jiff::Timestamp;
use serde::Serialize;
use tonic::Code;

use super::{
    connection::{Client, ConnectionArgs},
    cron_jobs,
    filters::{self, Filters},
    output::{self, Output, WideOutput, table},
    target::{Named, TargetArgs},
    views,
};
use crate::{
    api::{self, *},
    model::time,
    work::transitions,
};

/// How many of a Job's tasks are shown with it.
const TASKS_OF_A_JOB: i32 = 20;
/// How long before its Job's creation a task may seem to have ended, by its node's clock.
const CLOCK_SKEW: Duration = Duration::from_secs(3600);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  podherd get --state failed --since 12h
  podherd get --stuck -o wide           lists the stuck tasks, and then the stuck Jobs
  podherd get -n etl job/nightly
  podherd get -n etl cronjob/nightly    says how it is doing, and lists its runs
  podherd get node/node-7               lists the tasks on it, and says if it is failing
  podherd get job/                      lists all Jobs
  podherd get cronjob/                  lists all CronJobs, with what is wrong")]
pub struct GetArgs {
    #[command(flatten)]
    target: TargetArgs,
    /// List only the newest N
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    limit: Option<u32>,
    #[command(flatten)]
    output: WideOutput,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    connection: ConnectionArgs,
}

pub async fn run(mut args: GetArgs) -> anyhow::Result<()> {
    let has_named_namespace = args.target.namespace.is_some();
    args.target.default_namespace(&args.connection)?;
    let named = args.target.read(&args.connection.cluster)?;
    let is_one = matches!(named, Named::Task(_) | Named::Job(_));
    ensure!(
        !is_one || !args.filters.are_given() && args.limit.is_none(),
        "filters are for lists; leave them out, or the name"
    );
    if let Named::Node(node) = &named {
        ensure!(args.filters.nodes.is_empty(), "give node/{node} or --node, not both");
        args.filters.nodes.push(node.clone());
    }
    let mut client = args.connection.open().await?;
    let listed = match named {
        Named::Task(request) => return show_task(&mut client, request, args.output.plain()).await,
        Named::Job(request) => return show_job(&mut client, request, args.output.plain()).await,
        Named::Jobs => list_jobs(&mut client, String::new(), &args).await?,
        Named::CronJob(runs) => return show_cron_job(&mut client, *runs, &args).await,
        Named::CronJobs => list_cron_jobs(&mut client, &args).await?,
        Named::Nothing if args.filters.stuck => {
            list_tasks(&mut client, &args).await? + add_stuck_jobs(&mut client, &args).await?
        }
        Named::Node(_) | Named::Nothing => list_tasks(&mut client, &args).await?,
    };
    if let Some(namespace) = args.target.namespace.filter(|_| listed == 0) {
        let namespace = output::printable(&namespace);
        let whose = if has_named_namespace { "the namespace" } else { "the context's namespace," };
        eprintln!("podherd: there are none in {whose} {namespace}; -A looks in all");
    }
    Ok(())
}

async fn show_task(client: &mut Client, request: GetTaskRequest, output: Output) -> anyhow::Result<()> {
    let hint = match request.pod_name.as_str() {
        "job" | "jobs" => "; `podherd get job/` lists Jobs",
        "cronjob" | "cronjobs" | "cj" => "; `podherd get cronjob/` lists CronJobs",
        "node" | "nodes" => "; `podherd get node/NAME` lists a node's tasks",
        "pod" | "pods" | "tasks" => "; `podherd get` lists tasks",
        _ => "",
    };
    let found =
        client.get_task(request).await.map(tonic::Response::into_inner).map_err(|status| match status.code() {
            Code::NotFound => tonic::Status::not_found(format!("{}{hint}", status.message())),
            _ => status,
        })?;
    views::warn_of_namesakes(&found.gaps);
    output.print(&found, || found.task.iter().map(|task| views::task_details(task, &found.events)).collect())
}

async fn show_job(client: &mut Client, request: GetJobRequest, output: Output) -> anyhow::Result<()> {
    let found = client.get_job(request).await?.into_inner();
    views::warn_of_namesakes(&found.gaps);
    let Some(job) = found.job.as_ref().filter(|_| !output.is_json()) else { return output.print(&found, String::new) };
    // They are an extra, so a caller who may not list them still gets the Job.
    let tasks = newest_tasks_of(client, job, TASKS_OF_A_JOB).await.unwrap_or_default();
    output::print(&views::job_details(job, &tasks))
}

/// Those in memory, or else those in the history.
pub async fn newest_tasks_of(client: &mut Client, job: &Job, count: i32) -> Result<Vec<Task>, tonic::Status> {
    let request = ListTasksRequest {
        cluster: job.cluster.clone(),
        namespaces: vec![job.namespace.clone()],
        label_selector: format!("controller-uid={}", job.uid),
        newest_first: true,
        page_size: count,
        ..ListTasksRequest::default()
    };
    let mut tasks = client.list_tasks(request.clone()).await?.into_inner().tasks;
    if tasks.is_empty() {
        let ended_after = created(job).map(|created| api::timestamp(time::before(created, CLOCK_SKEW)));
        tasks = client.list_tasks(ListTasksRequest { ended_after, ..request }).await?.into_inner().tasks;
    }
    tasks.retain(|task| task.job_uid == job.uid);
    Ok(tasks)
}

/// Returns how many there were.
async fn list_tasks(client: &mut Client, args: &GetArgs) -> anyhow::Result<usize> {
    let GetArgs { target, filters, output, connection, limit } = args;
    let mut request = filters.request(&connection.cluster, target.namespace.as_ref(), target.profile.as_ref());
    request.newest_first = filters.has_period() || limit.is_some();
    let mut left = limit.map_or(usize::MAX, |limit| limit as usize);
    let mut rows = Vec::new();
    let mut listed = 0;
    let mut failing_nodes = Vec::new();
    let mut gaps;
    let now = Timestamp::now();
    loop {
        request.page_size = left.try_into().unwrap_or(i32::MAX);
        let page = client.list_tasks(request.clone()).await?.into_inner();
        rows.extend(rows_or_json(page.tasks.iter().take(left), |task| views::task_row(task, now), *output)?);
        if let Some(node) = page.unknown_nodes.first() {
            bail!("the cluster has no node {node:?}, and podherd knows of no such task on it");
        }
        failing_nodes.extend(page.failing_nodes);
        gaps = page.gaps;
        listed += page.tasks.len();
        left = left.saturating_sub(page.tasks.len());
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || left == 0 {
            break;
        }
    }
    if !request.newest_first {
        rows.sort();
    }
    print_table(views::TASK_COLUMNS, views::TASK_NARROW_COLUMNS, rows, *output)?;
    let is_about_a_node = matches!(target.read(""), Ok(Named::Node(_)));
    for line in failing_nodes.iter().map(views::failing_node_line) {
        if output.plain().is_json() || !is_about_a_node {
            eprintln!("podherd: {line}")
        } else {
            output::print(&format!("\n{line}\n"))?
        }
    }
    say_gaps(&gaps, "tasks", filters);
    Ok(listed)
}

fn say_gaps(gaps: &[Gap], what: &str, filters: &Filters) {
    // A list with no filter asks what there is now. That podherd is new is no news there.
    let is_news = |gap: &&Gap| filters.are_given() || gap.cause != "BeforeStart";
    // What is stuck has not ended, so only a watch that is down can hide any.
    for gap in gaps.iter().filter(is_news).filter(|gap| !filters.stuck || gap.cause == "Behind") {
        eprintln!("podherd: {}", views::gap_line(gap, what));
    }
}

/// Returns how many there were.
async fn list_jobs(client: &mut Client, cron_job: String, args: &GetArgs) -> anyhow::Result<usize> {
    let GetArgs { target, filters, output, connection, limit } = args;
    let of_tasks = filters.request(&connection.cluster, target.namespace.as_ref(), None);
    let of_jobs = filters::for_jobs(&of_tasks).context("--node is for tasks, since a Job's pods can be on many")?;
    let mut request = ListJobsRequest { cron_job, newest_first: limit.is_some(), ..of_jobs };
    let limit = limit.map_or(usize::MAX, |limit| limit as usize);
    let mut jobs = Vec::new();
    let gaps = loop {
        request.page_size = (limit - jobs.len()).try_into().unwrap_or(i32::MAX);
        let page = client.list_jobs(request.clone()).await?.into_inner();
        jobs.extend(page.jobs);
        request.page_token = page.next_page_token;
        if request.page_token.is_empty() || jobs.len() >= limit {
            break page.gaps;
        }
    };
    jobs.sort_by_key(|job| std::cmp::Reverse((created(job), job.name.clone())));
    let rows = rows_or_json(&jobs, |job| views::job_row(job, Timestamp::now()), *output)?;
    print_table(views::JOB_COLUMNS, views::JOB_NARROW_COLUMNS, rows, *output)?;
    say_gaps(&gaps, "Jobs", filters);
    Ok(jobs.len())
}

/// Lists the stuck Jobs below the stuck tasks, if there are any. Returns how many.
async fn add_stuck_jobs(client: &mut Client, args: &GetArgs) -> anyhow::Result<usize> {
    let GetArgs { target, filters, output, connection, .. } = args;
    let of_tasks = filters.request(&connection.cluster, target.namespace.as_ref(), target.profile.as_ref());
    let Some(request) = filters::for_jobs(&of_tasks) else { return Ok(0) };
    match client.list_jobs(ListJobsRequest { page_size: 1, ..request }).await {
        Ok(first) if first.get_ref().jobs.is_empty() => Ok(0),
        Ok(_) => {
            output::print(if output.plain().is_json() { "" } else { "\n" })?;
            list_jobs(client, String::new(), args).await
        }
        Err(status) => {
            eprintln!("podherd: cannot list stuck Jobs: {}", output::printable(status.message()));
            Ok(0)
        }
    }
}

/// Returns how many there were.
async fn list_cron_jobs(client: &mut Client, args: &GetArgs) -> anyhow::Result<usize> {
    let GetArgs { target, filters, output, connection, limit } = args;
    let ListTasksRequest { cluster, namespaces, label_selector, reasons, .. } =
        filters.request(&connection.cluster, target.namespace.as_ref(), None);
    let is_for_runs = !(filters.states.is_empty() && filters.faults.is_empty() && filters.nodes.is_empty());
    ensure!(
        !is_for_runs && filters.workloads.is_empty() && !filters.has_period() && !filters.stuck && limit.is_none(),
        "CronJobs take the filters -l and --reason; the others are for runs, as in cronjob/NAME or job/"
    );
    let request = ListCronJobsRequest { cluster, namespaces, label_selector, ..Default::default() };
    let ListCronJobsResponse { cron_jobs: mut found, gaps, .. } = cron_jobs::list(client, request).await?;
    found.retain(|cron_job| reasons.is_empty() || reasons.contains(&cron_job.reason));
    let rows = rows_or_json(&found, cron_jobs::row, *output)?;
    print_table(cron_jobs::COLUMNS, cron_jobs::NARROW_COLUMNS, rows, *output)?;
    say_gaps(&gaps, "runs", filters);
    Ok(found.len())
}

/// A CronJob that is gone, or that the caller may not see, still has its runs listed.
async fn show_cron_job(client: &mut Client, runs: ListJobsRequest, args: &GetArgs) -> anyhow::Result<()> {
    let found = cron_jobs::named_in(client, &runs).await;
    if let Err(status) = &found {
        eprintln!("podherd: cannot look at the CronJob itself: {}", output::printable(status.message()));
    }
    let is_absent = found.as_ref().is_ok_and(Vec::is_empty);
    let found = found.unwrap_or_default();
    if found.is_empty() {
        require_a_run(client, runs.clone(), is_absent).await?;
    }
    for cron_job in &found {
        if args.output.plain().is_json() {
            cron_jobs::warn_of_trouble(cron_job);
        } else {
            output::print(&cron_jobs::details(cron_job))?;
        }
    }
    list_jobs(client, runs.cron_job, args).await.map(drop)
}

/// Fails where podherd knows no run, in memory or in the history. The CronJob's name may be misspelled.
async fn require_a_run(client: &mut Client, all_runs: ListJobsRequest, is_absent: bool) -> anyhow::Result<()> {
    let in_memory = ListJobsRequest { page_size: 1, ..all_runs };
    let in_history = ListJobsRequest { ended_after: Some(Default::default()), newest_first: true, ..in_memory.clone() };
    let place = in_memory.namespaces.first().map(|namespace| format!(" in the namespace {namespace}"));
    let cron_job = format!("CronJob {:?}{}", in_memory.cron_job, place.unwrap_or_default());
    if client.list_jobs(in_memory).await?.into_inner().jobs.is_empty() {
        let Some(last) = client.list_jobs(in_history).await?.into_inner().jobs.pop() else {
            ensure!(!is_absent, "there is no {cron_job}, and podherd knows of no run of one");
            bail!("podherd knows of no run of a {cron_job}");
        };
        let ended = output::time(transitions::end_time(&last.history));
        eprintln!("podherd: its last run ended at {ended}; --since reaches into the history");
    }
    if is_absent {
        eprintln!("podherd: there is no {cron_job} any more");
    }
    Ok(())
}

fn created(job: &Job) -> Option<Timestamp> {
    api::from_timestamp(job.history.first()?.time?)
}

/// The messages' rows for a table. With `-o json` it prints them instead, and gives none.
fn rows_or_json<'a, M: Serialize + 'a, const N: usize>(
    messages: impl IntoIterator<Item = &'a M>,
    row: impl Fn(&M) -> [String; N],
    output: WideOutput,
) -> anyhow::Result<Vec<[String; N]>> {
    if output.plain().is_json() {
        output::print_all(messages.into_iter().map(output::json_line))?;
        return Ok(Vec::new());
    }
    Ok(messages.into_iter().map(row).collect())
}

/// Without `-o wide`, only the first `narrow` columns are shown.
fn print_table<const N: usize>(
    columns: [&str; N],
    narrow: usize,
    rows: Vec<[String; N]>,
    output: WideOutput,
) -> anyhow::Result<()> {
    if output.plain().is_json() {
        return Ok(());
    }
    let shown = if output.is_wide() { N } else { narrow };
    let rows = [columns.map(String::from)].into_iter().chain(rows);
    output::print(&table("", rows.map(|row| row.into_iter().take(shown))))
}
