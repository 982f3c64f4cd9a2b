//! `cronjob/` and `cronjob/NAME`, for `get`, `logs` and `wait`.

use std::time::Duration;

use tonic::{Code, Status};

use super::{
    connection::Client,
    output::{printable, short_duration, table, time},
    views,
};
use crate::{api::*, work::transitions};

pub const COLUMNS: [&str; 10] = [
    "NAMESPACE",
    "CRONJOB",
    "SCHEDULE",
    "LAST SUCCESS",
    "LAST FAILURE",
    "REASON",
    "MESSAGE",
    "ACTIVE",
    "USUAL",
    "NEXT",
];
/// How many of them are shown without `-o wide`.
pub const NARROW_COLUMNS: usize = 7;

pub fn row(cron_job: &CronJob) -> [String; 10] {
    let failure = cron_job.last_failure.as_ref().map(|run| format!("{} ({})", end_of(run), run.reason));
    [
        cron_job.namespace.clone(),
        cron_job.name.clone(),
        schedule(cron_job),
        cron_job.last_success.as_ref().map(end_of).unwrap_or_default(),
        failure.unwrap_or_default(),
        cron_job.reason.clone(),
        cron_job.message.clone(),
        cron_job.active_runs.to_string(),
        usual_run_time(cron_job),
        time(cron_job.next_schedule_time),
    ]
}

pub fn details(cron_job: &CronJob) -> String {
    let reason = if cron_job.reason.is_empty() { String::new() } else { format!(": {}", cron_job.reason) };
    let headline = printable(&format!("{}/cronjob/{}{reason}", cron_job.namespace, cron_job.name)).into_owned();
    let note = if reason.is_empty() { String::new() } else { format!("  {}\n\n", printable(&cron_job.message)) };
    let success = |run: &Job| format!("{} {}", end_of(run), run.name);
    let failure = |run: &Job| format!("{} ({}): {}", success(run), run.reason, views::message_cell(&run.message));
    let facts = [
        ("schedule", schedule(cron_job)),
        ("next run", time(cron_job.next_schedule_time)),
        ("last success", cron_job.last_success.as_ref().map_or("none that podherd knows of".into(), success)),
        ("last failure", cron_job.last_failure.as_ref().map(failure).unwrap_or_default()),
        ("last missed", cron_job.last_miss_message.clone()),
        ("usual run time", usual_run_time(cron_job)),
    ];
    let facts = facts.into_iter().filter(|(_, value)| !value.is_empty()).map(|(name, value)| [name.into(), value]);
    format!("{headline}\n{note}{}\n", table("  ", facts))
}

fn schedule(cron_job: &CronJob) -> String {
    format!("{} {}", cron_job.schedule, cron_job.time_zone).trim_end().into()
}

fn end_of(run: &Job) -> String {
    time(transitions::end_time(&run.history))
}

fn usual_run_time(cron_job: &CronJob) -> String {
    cron_job.usual_run_time.and_then(|usual| Duration::try_from(usual).ok()).map(short_duration).unwrap_or_default()
}

/// Every page, as one.
pub async fn list(client: &mut Client, mut request: ListCronJobsRequest) -> Result<ListCronJobsResponse, Status> {
    let mut all = client.list_cron_jobs(request.clone()).await?.into_inner();
    while !all.next_page_token.is_empty() {
        request.page_token = all.next_page_token;
        let page = client.list_cron_jobs(request.clone()).await?.into_inner();
        all.cron_jobs.extend(page.cron_jobs);
        all.next_page_token = page.next_page_token;
    }
    Ok(all)
}

/// The CronJobs whose runs `runs` asks for: one for each namespace that has the name.
pub async fn named_in(client: &mut Client, runs: &ListJobsRequest) -> Result<Vec<CronJob>, Status> {
    let request = ListCronJobsRequest {
        cluster: runs.cluster.clone(),
        namespaces: runs.namespaces.clone(),
        names: vec![runs.cron_job.clone()],
        ..ListCronJobsRequest::default()
    };
    Ok(list(client, request).await?.cron_jobs)
}

/// Says what is wrong, where standard output is not the place.
pub fn warn_of_trouble(cron_job: &CronJob) {
    let CronJob { namespace, name, reason, message, .. } = cron_job;
    if !reason.is_empty() {
        eprintln!("podherd: {}", printable(&format!("{namespace}/cronjob/{name} ({reason}): {message}")));
    }
}

fn not_found(runs: &ListJobsRequest) -> Status {
    let place = runs.namespaces.first().map(|namespace| format!(" in the namespace {namespace}"));
    Status::not_found(format!("there is no CronJob {:?}{}", runs.cron_job, place.unwrap_or_default()))
}

/// Fails for a name that no CronJob has, and says why one has no runs to show. Without the permission it says nothing.
pub async fn check_before_watching(client: &mut Client, runs: &ListJobsRequest) -> Result<(), Status> {
    let Ok(found) = named_in(client, runs).await else { return Ok(()) };
    found.iter().for_each(warn_of_trouble);
    if found.is_empty() { Err(not_found(runs)) } else { Ok(()) }
}

/// Names the newest run of a CronJob.
pub async fn newest_run(client: &mut Client, runs: &ListJobsRequest) -> Result<GetJobRequest, Status> {
    let name = &runs.cron_job;
    let mut found = named_in(client, runs).await?;
    if found.len() > 1 {
        let problem = format!("several namespaces have a CronJob {name:?}; name one with -n");
        return Err(Status::new(Code::FailedPrecondition, problem));
    }
    let Some(cron_job) = found.pop() else { return Err(not_found(runs)) };
    // The newest run may be an old one.
    if cron_job.missed_runs > 0 || cron_job.newest_run.is_none() {
        warn_of_trouble(&cron_job);
    }
    let Some(Job { cluster, namespace, name, uid, .. }) = cron_job.newest_run else {
        return Err(Status::not_found(format!("the CronJob {name:?} exists, but podherd knows of no run of it")));
    };
    eprintln!("podherd: its newest run is job/{}", printable(&name));
    Ok(GetJobRequest { cluster, namespace, name, uid })
}
