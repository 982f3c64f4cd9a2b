//! The report, laid out for a person.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::{Attention, Report, ReportArgs, WeekBefore};
use crate::{
    api::*,
    cli::{
        output::{printable, short_duration, table},
        views::{self, gap_line},
    },
    model::counted,
};

const BAR_WIDTH: i64 = 24;

pub fn of(report: &Report, args: &ReportArgs) -> String {
    let mut text = headline(report, args);
    text.extend(omissions(report, args).map(|line| format!("Incomplete: {}.\n", printable(&line))));
    text += &groups_table(report, args);
    if let Some(ended) = report.ended.as_ref().filter(|_| args.filters.reasons.is_empty()) {
        text += &lost_work(ended, args.top);
    }
    text += &attention(&report.attention);
    text.extend(report.summary.failing_nodes.iter().map(|node| format!("\n{}\n", views::failing_node_line(node))));
    text
}

fn headline(Report { summary, ended, .. }: &Report, args: &ReportArgs) -> String {
    let total = summary.total.clone().unwrap_or_default();
    let period = match (args.filters.since, args.filters.until) {
        (Some(since), Some(until)) => format!("from {since:.0} to {until:.0}"),
        (Some(since), None) => format!("since {since:.0}"),
        (None, Some(until)) => format!("before {until:.0}"),
        (None, None) => "within podherd's retention".into(),
    };
    let ended = ended.as_ref().map(|ended| ended.total.clone().unwrap_or_default());
    if args.is_final {
        let tries =
            ended.map(|all| format!("; {} of the {} that ended failed", all.failures, counted(all.count, "task")));
        return format!("{} {period}{}\n", counted(total.count, "final failure"), tries.unwrap_or_default());
    }
    let what = match ended {
        Some(all) => format!("{} among {} that ended", counted(total.count, "failure"), counted(all.count, "task")),
        None => counted(total.count, "task"),
    };
    let lost = length(total.lost_run_time);
    let lost = if lost.is_zero() { String::new() } else { format!("; {} of run time lost", short_duration(lost)) };
    format!("{what} {period}{lost}\n")
}

fn omissions(report: &Report, args: &ReportArgs) -> impl Iterator<Item = String> {
    let what = if args.is_final { "tasks and Jobs" } else { "tasks" };
    let gaps = report.summary.gaps.iter().map(move |gap| gap_line(gap, what));
    let without_jobs = report.summary.without_jobs.then(|| {
        "podherd or you may not list Jobs, so one counts once its latest pod has failed, and not at all without a pod".into()
    });
    let is_in_doubt = |week: &&WeekBefore| report.summary.groups.iter().any(|group| week.count_of(group).is_none());
    let week = report.week_before.as_ref().filter(is_in_doubt).map(|WeekBefore(week)| {
        let why = week.gaps.last().map_or("the week before has too many groups".into(), |gap| gap_line(gap, what));
        format!("nothing is called new, since {why}")
    });
    gaps.chain(without_jobs).chain(week).chain(report.attention.incomplete.iter().cloned())
}

fn groups_table(Report { summary, week_before, .. }: &Report, args: &ReportArgs) -> String {
    let Some(largest) = summary.groups.first().map(|group| group.count.max(1)) else { return String::new() };
    let total = summary.total.clone().unwrap_or_default();
    let (has_cores, has_gpus) = (total.lost_core_hours > 0.0, total.lost_gpu_hours > 0.0);
    let mut header = Vec::from_iter(args.by.iter().map(|item| item.trim_start_matches("label:").to_uppercase()));
    header.push("COUNT".into());
    header.extend(week_before.is_some().then(|| "WEEK BEFORE".into()));
    header.extend(["SHARE".into(), "TIME LOST".into()]);
    header.extend(has_cores.then(|| "CORE-HOURS".into()));
    header.extend(has_gpus.then(|| "GPU-HOURS".into()));
    header.push(String::new());

    let row = |group: &TaskGroup| {
        let mut row = Vec::from_iter(group.values.iter().map(|it| if it.is_empty() { "-".into() } else { it.clone() }));
        row.push(group.count.to_string());
        row.extend(week_before.as_ref().map(|week| match week.count_of(group) {
            None => "?".into(),
            Some(0) => "new".into(),
            Some(count) => count.to_string(),
        }));
        row.push(format!("{:.0}%", 100.0 * group.count as f64 / total.count.max(1) as f64));
        row.push(short_duration(length(group.lost_run_time)));
        row.extend(has_cores.then(|| hours(group.lost_core_hours)));
        row.extend(has_gpus.then(|| hours(group.lost_gpu_hours)));
        row.push("█".repeat((group.count * BAR_WIDTH / largest).max(1) as usize));
        row
    };
    let (shown, rest) = summary.groups.split_at(args.top.min(summary.groups.len()));
    let mut text = format!("\n{}", table("", [header].into_iter().chain(shown.iter().map(row))));
    let other_groups = rest.len() + summary.omitted_groups.unsigned_abs() as usize;
    if other_groups > 0 {
        let other_tasks = total.count - shown.iter().map(|group| group.count).sum::<i64>();
        let is_new = |group: &&TaskGroup| week_before.as_ref().is_some_and(|week| week.count_of(group) == Some(0));
        let new = match rest.iter().filter(is_new).count() {
            0 => String::new(),
            count => format!(", {count} of them new"),
        };
        text += &format!("and {other_tasks} more in {other_groups} smaller groups{new}, which --top shows\n");
    }
    text
}

/// The sums of some groups' times.
#[derive(Default)]
struct Cost {
    run_seconds: f64,
    core_hours: f64,
    lost_seconds: f64,
    lost_core_hours: f64,
    lost_gpu_hours: f64,
}

impl Cost {
    /// By the value at `place`, with the largest loss first.
    fn by(place: usize, groups: &[TaskGroup]) -> Vec<(String, Self)> {
        let mut costs: BTreeMap<String, Self> = BTreeMap::new();
        for group in groups {
            let cost = costs.entry(group.values.get(place).cloned().unwrap_or_default()).or_default();
            cost.run_seconds += length(group.run_time).as_secs_f64();
            cost.core_hours += group.core_hours;
            cost.lost_seconds += length(group.lost_run_time).as_secs_f64();
            cost.lost_core_hours += group.lost_core_hours;
            cost.lost_gpu_hours += group.lost_gpu_hours;
        }
        let mut costs = Vec::from_iter(costs.into_iter().filter(|(_, cost)| cost.run_seconds > 0.0));
        costs.sort_by(|(_, a), (_, b)| b.lost_core_hours.total_cmp(&a.lost_core_hours));
        costs
    }

    /// Rounded down, so that only a namespace that lost nothing has 100%.
    fn useful_share(&self) -> String {
        let by_cores = self.core_hours > 0.0;
        let lost = if by_cores { self.lost_core_hours / self.core_hours } else { self.lost_seconds / self.run_seconds };
        format!("{:.0}%", (100.0 * (1.0 - lost) + 1e-9).floor())
    }

    fn cells(&self, name: String) -> Vec<String> {
        let lost = short_duration(Duration::try_from_secs_f64(self.lost_seconds).unwrap_or(Duration::MAX));
        vec![name, lost, hours(self.lost_core_hours), hours(self.lost_gpu_hours)]
    }
}

/// `ended` is by namespace and fault.
fn lost_work(ended: &SummarizeTasksResponse, top: usize) -> String {
    let total = ended.total.clone().unwrap_or_default();
    if length(total.lost_run_time).is_zero() {
        return String::new();
    }
    let header = |titles: &[&str]| Vec::from_iter(titles.iter().map(ToString::to_string));
    let faults = Cost::by(1, &ended.groups).into_iter().filter(|(_, cost)| cost.lost_seconds > 0.0);
    let faults = faults.map(|(fault, cost)| cost.cells(fault.to_lowercase()));
    let namespaces = Cost::by(0, &ended.groups).into_iter().take(top);
    let namespaces = namespaces.map(|(name, cost)| [cost.cells(name), vec![cost.useful_share()]].concat());

    let (cores, gpus) = (hours(total.lost_core_hours), hours(total.lost_gpu_hours));
    let mut text = format!("\nLost in all failed tasks, retried or not: {cores} core-hours and {gpus} GPU-hours\n");
    text += &table("  ", [header(&["FAULT", "TIME LOST", "CORE-HOURS", "GPU-HOURS"])].into_iter().chain(faults));
    text += "\n";
    let titles = header(&["NAMESPACE", "TIME LOST", "CORE-HOURS", "GPU-HOURS", "USEFUL"]);
    text += &table("  ", [titles].into_iter().chain(namespaces));
    if total.without_requests > 0 {
        text += &format!(
            "  The core-hours leave out {} with no CPU request on record.\n",
            counted(total.without_requests, "task")
        );
    }
    text
}

fn attention(Attention { cron_jobs, stuck_jobs, stuck_tasks, .. }: &Attention) -> String {
    let row = |name: String, reason: &str, message: &str| vec![name, reason.into(), views::message_cell(message)];
    let cron_jobs =
        cron_jobs.iter().map(|it| row(format!("{}/cronjob/{}", it.namespace, it.name), &it.reason, &it.message));
    let with_age = |mut row: Vec<String>, history: &[Transition]| {
        row.insert(2, format!("{} old", views::age(history, Timestamp::now())));
        row
    };
    let jobs = stuck_jobs.iter().map(|job| {
        with_age(row(format!("{}/job/{}", job.namespace, job.name), &job.reason, &job.message), &job.history)
    });
    let tasks = stuck_tasks
        .iter()
        .map(|it| with_age(row(format!("{}/{}", it.namespace, it.pod_name), &it.reason, &it.message), &it.history));
    let sections = [
        ("CronJobs that did not run as scheduled", table("  ", cron_jobs)),
        ("Stuck now", table("  ", jobs.chain(tasks))),
    ];
    sections
        .into_iter()
        .filter(|(_, rows)| !rows.is_empty())
        .map(|(title, rows)| format!("\n{title}\n{rows}"))
        .collect()
}

/// With three digits or more.
fn hours(hours: f64) -> String {
    let decimals = if hours > 0.0 { (2.0 - hours.log10().floor()).clamp(0.0, 6.0) as usize } else { 0 };
    format!("{hours:.decimals$}")
}

fn length(duration: Option<prost_types::Duration>) -> Duration {
    duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
}
