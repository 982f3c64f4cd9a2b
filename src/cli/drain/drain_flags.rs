//! The flags that say what a drain may do.

use std::time::Duration;

use crate::{
    api::{self, DrainNodeRequest, OverrideBudgets, WorkPolicy, switches::SwitchChanges},
    model::{DrainPolicy, time::parse_duration},
};

#[derive(clap::Args)]
#[command(next_help_heading = "Waiting")]
pub struct DrainFlags {
    /// Give the plan, pod by pod, and change nothing
    #[arg(long, help_heading = None)]
    dry_run: bool,
    /// Evict tasks that still run this long after the drain's start [default: wait for them]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    wait_for_tasks: Option<Duration>,
    /// How long to wait for one kind of work, as WORK:wait, WORK:evict or WORK:DURATION; may be repeated
    ///
    /// WORK is a label selector, profile:NAME or profile:NAME:SELECTOR. The first that matches a pod applies.
    /// Example: --policy spark-role=executor:evict --policy profile:kyuubi:1h
    #[arg(long = "policy", value_name = "WORK:WAIT", value_parser = parse_policy)]
    policies: Vec<WorkPolicy>,
    /// Give up this long after the drain's start [default: never]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Staged force")]
#[group(requires = "override_budgets")]
pub struct ForceFlags {
    /// Delete pods that a disruption budget blocks, one at a time, once all of the following hold
    #[arg(long)]
    override_budgets: bool,
    /// The drain is older than this [default: 6h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    force_grace_period: Option<Duration>,
    /// The last forced deletion is older than this [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    force_interval: Option<Duration>,
    /// The pod is older than this [default: 72h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_pod_age: Option<Duration>,
    /// Every ready pod under the same budgets is older than this [default: 1h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_ready_sibling_age: Option<Duration>,
    /// Every unready pod under the same budgets is older than this [default: 6h]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    min_unready_sibling_age: Option<Duration>,
}

/// A request with these options, and no node yet.
pub fn request(
    cluster: &str,
    options: DrainFlags,
    switches: SwitchChanges,
    thresholds: ForceFlags,
) -> DrainNodeRequest {
    DrainNodeRequest {
        cluster: cluster.into(),
        dry_run: options.dry_run,
        wait_for_tasks: options.wait_for_tasks.map(api::duration),
        policies: options.policies,
        timeout: options.timeout.map(api::duration),
        override_budgets: thresholds.override_budgets.then(|| OverrideBudgets {
            grace_period: thresholds.force_grace_period.map(api::duration),
            interval: thresholds.force_interval.map(api::duration),
            min_pod_age: thresholds.min_pod_age.map(api::duration),
            min_ready_sibling_age: thresholds.min_ready_sibling_age.map(api::duration),
            min_unready_sibling_age: thresholds.min_unready_sibling_age.map(api::duration),
        }),
        ..switches.into_request()
    }
}

/// Neither a selector nor a profile's name has a colon.
fn parse_policy(text: &str) -> Result<WorkPolicy, String> {
    let (profile, selector, wait) = match Vec::from_iter(text.split(':'))[..] {
        ["profile", profile, wait] if !profile.is_empty() => (profile, "", wait),
        ["profile", profile, selector, wait] if !profile.is_empty() => (profile, selector, wait),
        [selector, wait] if selector != "profile" => ("", selector, wait),
        _ => return Err("write it as in spark-role=executor:evict or profile:kyuubi:1h".into()),
    };
    Ok(DrainPolicy::try_from(wait.to_owned())?.for_work(selector, profile))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_policy_names_its_work_and_its_wait() {
        let read =
            |text| parse_policy(text).map(|it| (it.profile, it.label_selector, it.wait_at_most.map(|it| it.seconds)));
        assert_eq!(read("a in (b,c):evict"), Ok((String::new(), "a in (b,c)".into(), Some(0))));
        assert_eq!(read("profile:kyuubi:1h"), Ok(("kyuubi".into(), String::new(), Some(3600))));
        assert_eq!(read("profile:spark:team=a:wait"), Ok(("spark".into(), "team=a".into(), None)));
        for bad in ["evict", "profile:evict", "profile::1h", "a=b:soon", "a=b:", "a:b:c"] {
            assert!(read(bad).is_err(), "{bad}");
        }
    }
}
