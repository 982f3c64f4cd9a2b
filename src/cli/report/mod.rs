//! `podherd report`: what failed, what that cost, and what is not running.

mod attention;
mod text;

use std::time::Duration;

use anyhow::ensure;
use jiff::Timestamp;
use serde_json::{Value, json, to_value};

use self::attention::Attention;
use super::{
    connection::{Client, ConnectionArgs},
    filters::Filters,
    output::{self, Output},
};
use crate::{
    api::{self, *},
    model::time,
};

const DAY: Duration = Duration::from_secs(24 * 3600);
const WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

#[derive(clap::Args)]
#[command(
    after_help = "It counts failures: tasks that are FAILED, KILLED or LOST, except those that were no longer needed.
With --state, --fault or --stuck it counts what those select.

Examples:
  podherd report --by workload --final
  podherd report --since 22:00 --by reason,node,label:team"
)]
pub struct ReportArgs {
    /// What to count by: workload, state, reason, fault, node, zone, namespace, profile, label:NAME
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "reason,fault")]
    by: Vec<String>,
    /// Count only work that failed for good, and each run of it once [default period: --since 24h]
    #[arg(long = "final", conflicts_with = "stuck")]
    is_final: bool,
    /// The most rows in a table
    #[arg(long, value_name = "N", default_value_t = 20)]
    top: usize,
    /// Only this namespace [default: the context's, or else all]
    #[arg(short, long, value_name = "NAME")]
    namespace: Option<String>,
    /// All namespaces, whatever the context's is
    #[arg(short = 'A', long, conflicts_with = "namespace")]
    all_namespaces: bool,
    /// Only this profile
    #[arg(long, value_name = "NAME")]
    profile: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    filters: Filters,
    #[command(flatten)]
    connection: ConnectionArgs,
}

struct Report {
    summary: SummarizeTasksResponse,
    /// All tasks that ended, by namespace and fault. Only where the summary is of failures.
    ended: Option<SummarizeTasksResponse>,
    week_before: Option<WeekBefore>,
    attention: Attention,
}

/// The same summary, for the seven days before the report's.
struct WeekBefore(SummarizeTasksResponse);

impl WeekBefore {
    fn is_whole(&self) -> bool {
        self.0.gaps.is_empty() && self.0.omitted_groups == 0
    }

    /// `None` where it has none, but may lack some.
    fn count_of(&self, group: &TaskGroup) -> Option<i64> {
        let earlier = self.0.groups.iter().find(|earlier| earlier.values == group.values);
        earlier.map(|earlier| earlier.count).or(self.is_whole().then_some(0))
    }
}

pub async fn run(mut args: ReportArgs) -> anyhow::Result<()> {
    args.by.iter_mut().for_each(|item| *item = item.trim().into());
    if args.is_final && args.filters.since.is_none() {
        args.filters.since = Some(time::before(args.filters.until.unwrap_or_else(Timestamp::now), DAY));
    }
    ensure!(args.filters.since.is_none_or(|since| since <= Timestamp::now()), "--since lies in the future");
    args.namespace = args.connection.namespace(args.namespace.take(), args.all_namespaces)?;
    // Two teams can each have a workload of one name.
    let has = |dimension| args.by.iter().any(|item| item == dimension);
    if args.namespace.is_none() && has("workload") && !has("namespace") {
        args.by.push("namespace".into());
    }
    let report = ask(&mut args.connection.open().await?, &args).await?;
    if !args.filters.reasons.is_empty() && report.summary.groups.is_empty() {
        eprintln!("podherd: --reason goes by the exact spelling, such as OOMKilled; `--by reason` lists those in use");
    }
    if args.output.is_json() {
        output::print_json(&to_json(&report, &args)?)
    } else {
        output::print(&text::of(&report, &args))
    }
}

async fn ask(client: &mut Client, args: &ReportArgs) -> anyhow::Result<Report> {
    let filters = args.filters.request(&args.connection.cluster, args.namespace.as_ref(), args.profile.as_ref());
    let ListTasksRequest { states, reasons, faults, stuck, .. } = filters.clone();
    let all_ended = SummarizeTasksRequest {
        cluster: filters.cluster.clone(),
        namespaces: filters.namespaces.clone(),
        profiles: filters.profiles.clone(),
        label_selector: filters.label_selector.clone(),
        nodes: filters.nodes.clone(),
        workloads: filters.workloads.clone(),
        ended_after: filters.ended_after,
        ended_before: filters.ended_before,
        states: TaskState::UNSUCCESSFUL.into_iter().chain([TaskState::Succeeded]).map(Into::into).collect(),
        group_by: vec!["namespace".into(), "fault".into()],
        ..SummarizeTasksRequest::default()
    };
    let counts_failures = states.is_empty() && faults.is_empty() && stuck.is_none();
    let group_by = args.by.clone();
    let mut selected =
        SummarizeTasksRequest { states, reasons, faults, stuck, group_by, r#final: args.is_final, ..all_ended.clone() };
    if counts_failures {
        selected.states = TaskState::UNSUCCESSFUL.map(Into::into).into();
        selected.faults = Fault::OF_FAILURES.map(Into::into).into();
    }
    let is_about_workloads = args.is_final || args.by.iter().any(|item| item == "workload");
    let week_before = args.filters.since.filter(|_| is_about_workloads).map(|since| SummarizeTasksRequest {
        ended_after: Some(api::timestamp(time::before(since, WEEK))),
        ended_before: Some(api::timestamp(since)),
        ..selected.clone()
    });

    // A caller gets two searches at once. All that ended is by far the largest.
    let mut second = client.clone();
    let of_failures = async {
        let summary = client.summarize_tasks(selected).await?.into_inner();
        let week_before = summarize_if_asked(client, week_before).await?.map(WeekBefore);
        let mut attention = Attention::default();
        if args.filters.until.is_some() {
            let note = "with --until, CronJobs and stuck work are left out";
            attention.incomplete.extend(counts_failures.then(|| note.into()));
        } else if counts_failures || args.filters.stuck {
            attention = Attention::ask(client, filters, args.top).await;
        }
        Ok((summary, week_before, attention))
    };
    let of_all = summarize_if_asked(&mut second, counts_failures.then_some(all_ended));
    let ((summary, week_before, attention), ended) = tokio::try_join!(of_failures, of_all)?;
    Ok(Report { summary, ended, week_before, attention })
}

async fn summarize_if_asked(
    client: &mut Client,
    request: Option<SummarizeTasksRequest>,
) -> Result<Option<SummarizeTasksResponse>, tonic::Status> {
    let Some(request) = request else { return Ok(None) };
    Ok(Some(client.summarize_tasks(request).await?.into_inner()))
}

fn to_json(Report { summary, ended, week_before, attention }: &Report, args: &ReportArgs) -> anyhow::Result<Value> {
    let mut report = to_value(summary)?;
    report["groupBy"] = args.by.clone().into();
    if let Some(week) = week_before {
        report["weekBeforeGaps"] = to_value(&week.0.gaps)?;
        for (index, group) in summary.groups.iter().enumerate() {
            let count = week.count_of(group);
            report["groups"][index]["weekBefore"] = count.into();
            report["groups"][index]["new"] = count.map(|count| count == 0).into();
        }
    }
    if let Some(ended) = ended {
        report["allEnded"] = json!({"total": ended.total.clone().unwrap_or_default(), "groups": ended.groups});
    }
    report["cronJobs"] = to_value(&attention.cron_jobs)?;
    report["stuckJobs"] = to_value(&attention.stuck_jobs)?;
    report["stuckTasks"] = to_value(&attention.stuck_tasks)?;
    report["incomplete"] = attention.incomplete.clone().into();
    Ok(report)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_is_new_against_a_week_that_may_lack_it() {
        let group = |name: &str| TaskGroup { values: vec![name.into()], count: 3, ..TaskGroup::default() };
        let counts = |week| ["old", "other"].map(|name| WeekBefore::count_of(week, &group(name)));
        let whole = SummarizeTasksResponse { groups: vec![group("old")], ..Default::default() };
        let with_gap = WeekBefore(SummarizeTasksResponse { gaps: vec![Gap::default()], ..whole.clone() });
        let cut_short = WeekBefore(SummarizeTasksResponse { omitted_groups: 1, ..whole.clone() });
        let whole = WeekBefore(whole);

        assert_eq!(counts(&whole), [Some(3), Some(0)]);
        assert_eq!([counts(&with_gap), counts(&cut_short)], [[Some(3), None]; 2]);
    }
}
