//! Finding the nodes whose tasks fail far more often than the others'.

use crate::api::TaskGroup;

const MIN_FAILURES: i64 = 5;
/// How many times the others' rate counts as far more often.
const MIN_RATIO: f64 = 3.0;
/// How often chance alone may name some node of a cluster.
const FALSE_ALARM_RATE: f64 = 0.01;
const MAX_OUTLIERS: usize = 5;

#[derive(Debug, serde::Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Outlier {
    pub node: String,
    pub tasks: i64,
    pub failures: i64,
    /// From 0 to 1.
    pub rate_elsewhere: f64,
}

/// Takes the ended tasks, grouped by node. Gives those with the most failures first.
pub fn outliers(groups: &[TaskGroup]) -> Vec<Outlier> {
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
