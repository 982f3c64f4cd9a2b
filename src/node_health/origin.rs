//! Whose work a task is.

use std::hash::{BuildHasher, Hash, Hasher};

use crate::{
    api::Task,
    model::{Owner, Pairs, looks_generated, split_cron_run},
};

/// Labels by which a scheduler ties pods together that have no controller, or several. The first that is there counts.
const OWNER_LABELS: [&str; 11] = [
    "dag_id",
    "spark-app-selector",
    "workflows.argoproj.io/workflow",
    "execution-id",
    "tekton.dev/pipelineRun",
    "jobset.sigs.k8s.io/jobset-name",
    "training.kubeflow.org/job-name",
    "ray.io/cluster",
    "dagster/run-id",
    "prefect.io/flow-run-id",
    "v3.job.titus.netflix.com/job-id",
];

/// The digest of a tenant, a family or an owner. None equals one of another kind or of another namespace.
pub type GroupId = u64;

/// Three groups that a task is in, each a part of the one before.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    /// Its namespace, which is the only one of these that a pod's author can't choose freely.
    pub tenant: GroupId,
    /// The owners whose names differ only in numbers and random parts.
    pub family: GroupId,
    /// Its DAG, application, CronJob, Job or other controller. A pod with none is its own.
    pub owner: GroupId,
}

impl Origin {
    pub fn of(task: &Task, labels: &Pairs, controller: Option<&Owner>, digests: &impl BuildHasher) -> Self {
        let name = owner_name(task, labels, controller);
        let tenant = tenant_of(&task.namespace, digests);
        let mut family = digests.build_hasher();
        (tenant, "family").hash(&mut family);
        words_of(name).for_each(|word| word.hash(&mut family));
        Self { tenant, family: family.finish(), owner: digests.hash_one((tenant, "owner", name)) }
    }

    pub fn groups(self) -> [GroupId; 3] {
        [self.tenant, self.family, self.owner]
    }
}

pub fn tenant_of(namespace: &str, digests: &impl BuildHasher) -> GroupId {
    digests.hash_one(namespace)
}

fn owner_name<'a>(task: &'a Task, labels: &'a Pairs, controller: Option<&'a Owner>) -> &'a str {
    if let Some(name) = OWNER_LABELS.iter().find_map(|label| labels.get(label)) {
        return name;
    }
    if task.job_name.is_empty() {
        return controller.map_or(&task.pod_name, |controller| &controller.name);
    }
    split_cron_run(&task.job_name).map_or(&task.job_name, |(cron_job, _)| cron_job)
}

/// The parts of a name that a person chose.
fn words_of(name: &str) -> impl Iterator<Item = &str> {
    name.split(['-', '_', '.'])
        .filter(|part| !looks_generated(part))
        .map(|part| part.trim_end_matches(char::is_numeric))
        .filter(|word| !word.is_empty() && !word.contains(char::is_numeric))
}

#[cfg(test)]
mod tests {
    use super::words_of;

    #[test]
    fn a_family_is_named_without_numbers_and_random_parts() {
        for name in ["load-orders", "load-orders-17", "load-orders17", "load_orders.x7k2p", "load-orders-3f9a1c-bxkzw"]
        {
            assert_eq!(Vec::from_iter(words_of(name)), ["load", "orders"], "{name}");
        }
    }
}
