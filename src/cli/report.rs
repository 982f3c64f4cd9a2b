//! `podherd report`: what failed, counted.

use std::time::Duration;

use super::{
    connection::ConnectionArgs,
    filters::Filters,
    output::{self, Output, printable, short_duration, table},
    views::gap_line,
};
use crate::api::*;

const BAR_WIDTH: i64 = 24;
const MIN_FAILURES: i64 = 5;
/// How many times the others' rate counts as far more often.
const MIN_RATIO: f64 = 3.0;
/// How often chance alone may name some node of a cluster.
const FALSE_ALARM_RATE: f64 = 0.01;
const MAX_OUTLIERS: usize = 5;

#[derive(clap::Args)]
#[command(
    after_help = "It counts failures: tasks that are FAILED, KILLED or LOST, except those that were no longer needed.
With --state, --fault or --stuck it counts what those select.

Example:
  podherd report --since 12h --by reason,node,label:team"
)]
pub struct ReportArgs {
    /// What to count by: state, reason, fault, node, namespace, profile, label:NAME
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "reason,fault")]
    by: Vec<String>,
    /// The most rows in the table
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

pub async fn run(args: ReportArgs) -> anyhow::Result<()> {
    let namespace = args.connection.namespace(args.namespace.clone(), args.all_namespaces)?;
    let filters = args.filters.request(&args.connection.cluster, namespace.as_ref(), args.profile.as_ref());
    // A node's failures are compared with all that ended on it, and with the other nodes.
    let by_node = SummarizeTasksRequest {
        cluster: filters.cluster,
        namespaces: filters.namespaces,
        profiles: filters.profiles,
        label_selector: filters.label_selector,
        ended_after: filters.ended_after,
        ended_before: filters.ended_before,
        states: [TaskState::Succeeded, TaskState::Failed, TaskState::Killed, TaskState::Lost].map(Into::into).into(),
        group_by: vec!["node".into()],
        ..SummarizeTasksRequest::default()
    };
    let mut selected = SummarizeTasksRequest {
        states: filters.states,
        reasons: filters.reasons,
        faults: filters.faults,
        nodes: filters.nodes,
        stuck: filters.stuck,
        group_by: args.by.iter().map(|item| item.trim().into()).collect(),
        ..by_node.clone()
    };
    let counts_failures = selected.states.is_empty() && selected.faults.is_empty() && selected.stuck.is_none();
    if counts_failures {
        selected.states = [TaskState::Failed, TaskState::Killed, TaskState::Lost].map(Into::into).into();
        selected.faults = [Fault::User, Fault::Infrastructure, Fault::Unknown].map(Into::into).into();
    }

    let (chosen_nodes, has_reasons) = (selected.nodes.clone(), !selected.reasons.is_empty());
    let mut client = args.connection.open().await?;
    let mut second = client.clone();
    let (summary, nodes) = tokio::try_join!(client.summarize_tasks(selected), second.summarize_tasks(by_node))?;
    let (summary, nodes) = (summary.into_inner(), nodes.into_inner());
    if has_reasons && summary.groups.is_empty() {
        eprintln!("podherd: --reason goes by the exact spelling, such as OOMKilled; `--by reason` lists those in use");
    }
    let outliers = outliers(&nodes.groups);
    if args.output.is_json() {
        let mut report = output::to_json(&summary)?;
        report["groupBy"] = args.by.into();
        report["outlierNodes"] = serde_json::to_value(outliers)?;
        return output::print_json(&report);
    }
    let on_chosen_nodes = nodes.groups.iter().filter(|group| group.values.iter().any(|it| chosen_nodes.contains(it)));
    let ended = if chosen_nodes.is_empty() {
        nodes.total.map_or(0, |total| total.count)
    } else {
        on_chosen_nodes.map(|group| group.count).sum()
    };
    let headline = headline(&args.filters, &summary, counts_failures.then_some(ended));
    let warnings: String = outliers.iter().map(describe_outlier).collect();
    let gaps: String = summary.gaps.iter().map(|gap| format!("Incomplete: {}.\n", gap_line(gap, "tasks"))).collect();
    output::print(&format!("{headline}{gaps}{}{warnings}", groups_table(&summary, &args.by, args.top)))
}

/// `ended` is given where the summary is of failures.
fn headline(filters: &Filters, summary: &SummarizeTasksResponse, ended: Option<i64>) -> String {
    let total = summary.total.clone().unwrap_or_default();
    let period = match (filters.since, filters.until) {
        (Some(since), Some(until)) => format!("from {since:.0} to {until:.0}"),
        (Some(since), None) => format!("since {since:.0}"),
        (None, Some(until)) => format!("before {until:.0}"),
        (None, None) => "within podherd's retention".into(),
    };
    let plural = |count: i64, noun: &str| format!("{count} {noun}{}", if count == 1 { "" } else { "s" });
    let what = match ended {
        Some(ended) => format!("{} among {} that ended", plural(total.count, "failure"), plural(ended, "task")),
        None => plural(total.count, "task"),
    };
    let lost = if lost_time(&total).is_zero() {
        String::new()
    } else {
        format!("; {} of run time lost", short_duration(lost_time(&total)))
    };
    format!("{what} {period}{lost}\n")
}

fn groups_table(summary: &SummarizeTasksResponse, by: &[String], top: usize) -> String {
    let Some(largest) = summary.groups.first().map(|group| group.count.max(1)) else { return String::new() };
    let total = summary.total.as_ref().map_or(0, |total| total.count);
    let titles = by.iter().map(|item| item.trim().trim_start_matches("label:").to_uppercase());
    let header = Vec::from_iter(titles.chain(["COUNT", "SHARE", "TIME LOST", ""].map(String::from)));

    let (shown, rest) = summary.groups.split_at(top.min(summary.groups.len()));
    let row = |group: &TaskGroup| {
        let values = group.values.iter().map(|value| if value.is_empty() { "-".into() } else { value.clone() });
        let bar = "█".repeat((group.count * BAR_WIDTH / largest).max(1) as usize);
        let share = format!("{:.0}%", 100.0 * group.count as f64 / total.max(1) as f64);
        Vec::from_iter(values.chain([group.count.to_string(), share, short_duration(lost_time(group)), bar]))
    };
    let mut text = format!("\n{}", table("", [header].into_iter().chain(shown.iter().map(row))));
    let other_groups = rest.len() + summary.omitted_groups.unsigned_abs() as usize;
    if other_groups > 0 {
        let other_tasks = total - shown.iter().map(|group| group.count).sum::<i64>();
        text += &format!("and {other_tasks} more in {other_groups} smaller groups, which --top shows\n");
    }
    text
}

fn describe_outlier(outlier: &Outlier) -> String {
    let Outlier { node, tasks, failures, rate_elsewhere } = outlier;
    let rate = 100.0 * *failures as f64 / *tasks as f64;
    let line = format!(
        "Look at the node {node}: {failures} of its {tasks} tasks failed ({rate:.0}%), against {:.1}% on the others.",
        100.0 * rate_elsewhere
    );
    format!("\n{}\n", printable(&line))
}

fn lost_time(group: &TaskGroup) -> Duration {
    group.lost_run_time.and_then(|time| time.try_into().ok()).unwrap_or_default()
}

/// A node whose tasks fail far more often than the others'.
#[derive(Debug, serde::Serialize)]
#[serde(rename_all = "camelCase")]
struct Outlier {
    node: String,
    tasks: i64,
    failures: i64,
    /// From 0 to 1.
    rate_elsewhere: f64,
}

/// Takes the ended tasks, grouped by node. Gives those with the most failures first.
fn outliers(groups: &[TaskGroup]) -> Vec<Outlier> {
    // A pod that never got a node says nothing about any.
    let nodes =
        Vec::from_iter(groups.iter().filter_map(|it| Some((it.values.first().filter(|node| !node.is_empty())?, it))));
    let all_tasks: i64 = nodes.iter().map(|(_, group)| group.count).sum();
    let all_failures: i64 = nodes.iter().map(|(_, group)| group.failures).sum();

    let mut found = Vec::new();
    for (node, group) in &nodes {
        let (other_tasks, other_failures) = (all_tasks - group.count, all_failures - group.failures);
        if group.failures < MIN_FAILURES || other_tasks == 0 {
            continue;
        }
        let rate_elsewhere = other_failures as f64 / other_tasks as f64;
        let is_far_more = group.failures as f64 / group.count as f64 >= MIN_RATIO * rate_elsewhere;
        let chance = || chance_of_so_many(group.failures, group.count, all_failures, all_tasks);
        if is_far_more && chance() * nodes.len() as f64 <= FALSE_ALARM_RATE {
            found.push(Outlier { node: (*node).clone(), tasks: group.count, failures: group.failures, rate_elsewhere });
        }
    }
    found.sort_by_key(|outlier| std::cmp::Reverse(outlier.failures));
    found.truncate(MAX_OUTLIERS);
    found
}

/// The chance that `failures` or more fall among a node's `tasks`, if all nodes were alike: Fisher's exact test.
fn chance_of_so_many(failures: i64, tasks: i64, all_failures: i64, all_tasks: i64) -> f64 {
    let ln_choose = |n: i64, k: i64| (0..k).map(|i| ((n - i) as f64 / (i + 1) as f64).ln()).sum::<f64>();
    let all_others = all_tasks - all_failures;
    let ln_exactly =
        ln_choose(all_failures, failures) + ln_choose(all_others, tasks - failures) - ln_choose(all_tasks, tasks);
    let (mut exactly, mut sum) = (ln_exactly.exp(), 0.0);
    for k in failures..=tasks.min(all_failures) {
        sum += exactly;
        exactly *= ((all_failures - k) * (tasks - k)) as f64 / ((k + 1) * (all_others - tasks + k + 1)) as f64;
    }
    sum
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(nodes: impl IntoIterator<Item = (i64, i64)>) -> Vec<String> {
        let group = |(index, (count, failures)): (usize, (i64, i64))| TaskGroup {
            values: vec![format!("n{index}")],
            count,
            failures,
            lost_run_time: None,
        };
        let groups = Vec::from_iter(nodes.into_iter().enumerate().map(group));
        outliers(&groups).into_iter().map(|outlier| outlier.node).collect()
    }

    #[test]
    fn a_node_is_named_for_its_rate_and_not_for_its_size() {
        assert_eq!(named([(20, 1), (20, 15), (20, 0), (20, 1)]), ["n1"]);
        assert_eq!(named([(10, 8), (10, 0), (10, 0)]), ["n0"]);
        assert_eq!(named([(20, 15), (5, 5), (22, 2), (22, 2)]), ["n0"]);
        assert!(named([(10_000, 500), (100, 5), (100, 4)]).is_empty());
        assert!(named([(2, 2), (100, 1)]).is_empty());
        assert!(named([(100, 100)]).is_empty());
    }

    #[test]
    fn the_chance_is_that_of_the_tea_tasting_experiment() {
        assert!((chance_of_so_many(3, 4, 4, 8) - 17.0 / 70.0).abs() < 1e-12);
    }

    #[test]
    fn chance_alone_names_no_node_of_a_large_cluster() {
        let mut random = fastrand::Rng::with_seed(1);
        let nodes = (0..5000).map(|_| (30, (0..30).filter(|_| random.f64() < 0.05).count() as i64));
        assert!(named(nodes).is_empty());
    }
}
