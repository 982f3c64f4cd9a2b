//! What each scheduler's labels say about a task or a Job. docs/history.md says what that is used for.

use std::{borrow::Cow, collections::BTreeMap};

use super::Standing::{self, NamedRun, UniqueRun};
use crate::model::{Pairs, looks_generated};

use self::Part::*;

/// The first that can be filled in applies.
pub(super) const WORKLOADS: &[&[Part]] = &[
    &[Needs("sparkoperator.k8s.io/scheduled-app-name")],
    &[Needs("dag_id"), Needs("task_id")],
    &[Needs("dagster/job"), MayHave("dagster/op")],
    &[Needs("prefect.io/flow-name")],
    &[Needs("metaflow/flow_name"), MayHave("metaflow/step_name")],
    &[Needs("nextflow.io/processName")],
    &[Needs("tekton.dev/pipeline"), MayHave("tekton.dev/pipelineTask")],
    &[Needs("tekton.dev/task")],
    &[ArgoWorkflow, ArgoStep],
    &[IfHas("execution-id"), Needs("task-name")],
    &[IfHas("flyte.org/managed"), Needs("task-name")],
    &[Needs("sparkoperator.k8s.io/app-name")],
    &[Needs("spark-app-name")],
    &[Needs("jobset.sigs.k8s.io/jobset-name")],
    &[Needs("training.kubeflow.org/job-name")],
    &[Needs("volcano.sh/job-name")],
    &[Needs("ray.io/originated-from-cr-name")],
    &[Needs("ray.io/cluster")],
];

/// How a scheduler marks the pods or Jobs of one run.
pub(super) struct Run {
    pub scheduler: &'static str,
    pub name: &'static [Part],
    /// What tells those apart that run side by side.
    pub place: &'static [Part],
    pub standing: Standing,
}

const fn run(scheduler: &'static str, standing: Standing, name: &'static [Part], place: &'static [Part]) -> Run {
    Run { scheduler, name, place, standing }
}

/// The first whose name can be filled in applies. Stores keep digests of these names.
pub(super) const RUNS: &[Run] = &[
    run("airflow", UniqueRun, &[Needs("dag_id"), Needs("task_id"), Needs("run_id"), MayHave("map_index")], &[]),
    run("dagster", UniqueRun, &[Needs("dagster/run-id"), MayHave("dagster/op")], &[]),
    run("prefect", UniqueRun, &[Needs("prefect.io/flow-run-id")], &[]),
    run(
        "metaflow",
        UniqueRun,
        &[Needs("metaflow/flow_name"), Needs("metaflow/run_id"), Needs("metaflow/task_id")],
        &[],
    ),
    run("tekton", NamedRun, &[Needs("tekton.dev/taskRun"), MayHave("tekton.dev/taskRunUID")], &[]),
    run("argo", NamedRun, &[ArgoNode], &[]),
    run("flyte", UniqueRun, &[IfHas("flyte.org/managed"), Needs("run"), Needs("action")], &[]),
    run("flyte", UniqueRun, &[Needs("execution-id"), Needs("node-id"), NameWithoutAttempt], &[]),
    run("kyuubi", UniqueRun, &[Needs("kyuubi-unique-tag")], &[]),
    run("spark", UniqueRun, &[Needs("spark-app-selector")], &[]),
    run(
        "jobset",
        NamedRun,
        &[Needs("jobset.sigs.k8s.io/jobset-name"), MayHave("jobset.sigs.k8s.io/jobset-uid")],
        &[Name],
    ),
    run("kubeflow", NamedRun, &[Needs("training.kubeflow.org/job-name")], &[Name]),
    run("volcano", NamedRun, &[Needs("volcano.sh/job-name")], &[Name]),
];

/// The labels of pods that their application replaces. If it can't go on, its own pod fails.
const REPLACEABLE_WORKERS: [&[(&str, &str)]; 3] = [
    &[("spark-role", "executor")],
    &[("ray.io/node-type", "worker")],
    &[("type", "flink-native-kubernetes"), ("component", "taskmanager")],
];

const ARGO_WORKFLOW: &str = "workflows.argoproj.io/workflow";
const ARGO_NODE: &str = "workflows.argoproj.io/node-name";

/// One piece of a name.
pub(super) enum Part {
    /// A label or an attribute, without which there is no name.
    Needs(&'static str),
    MayHave(&'static str),
    /// It has to be there, but is no part of the name.
    IfHas(&'static str),
    /// The name of an Argo workflow, without what differs from run to run.
    ArgoWorkflow,
    ArgoStep,
    /// What the tries of an Argo step share.
    ArgoNode,
    /// The name of the pod or the Job.
    Name,
    /// The same up to its last dash, after which Flyte numbers the attempts.
    NameWithoutAttempt,
}

/// What a scheduler has put on a task or a Job.
#[derive(Clone, Copy)]
pub(super) struct Markings<'a> {
    pub labels: &'a Pairs,
    pub attributes: &'a BTreeMap<String, String>,
    pub name: &'a str,
    /// A label may have been cut to fit, where an attribute is exact. But all of a run's pods have the label.
    pub prefers_labels: bool,
}

impl<'a> Markings<'a> {
    /// `None` if a part that is needed is missing. A part that may be missing is then empty.
    pub fn fill(&self, parts: &[Part]) -> Option<Vec<Cow<'a, str>>> {
        let fill = |part: &Part| {
            Some(match part {
                Needs(name) => self.get(name)?.into(),
                MayHave(name) => self.get(name).unwrap_or_default().into(),
                IfHas(name) => self.get(name).map(|_| "")?.into(),
                ArgoWorkflow => without_run_suffix(self.get(ARGO_WORKFLOW)?).into(),
                ArgoStep => self.argo_step().unwrap_or_default().into(),
                ArgoNode => without_argo_tries(self.get(ARGO_NODE)?).into(),
                Name => self.name.into(),
                NameWithoutAttempt => self.name.rsplit_once('-')?.0.into(),
            })
        };
        parts.iter().map(fill).collect()
    }

    pub fn is_replaceable_worker(&self) -> bool {
        REPLACEABLE_WORKERS.iter().any(|labels| labels.iter().all(|(key, value)| self.labels.get(key) == Some(value)))
    }

    fn get(&self, name: &str) -> Option<&'a str> {
        let attribute = self.attributes.get(name).map(String::as_str);
        let label = self.labels.get(name);
        let value = if self.prefers_labels { label.or(attribute) } else { attribute.or(label) };
        value.filter(|value| !value.is_empty())
    }

    /// `load`, of the node `etl-x7k2p[1].load(0:orders)(2)`.
    fn argo_step(&self) -> Option<String> {
        let path = without_argo_tries(self.get(ARGO_NODE)?.strip_prefix(self.get(ARGO_WORKFLOW)?)?);
        Some(path.split('(').next()?.rsplit_once('.')?.1.into())
    }
}

/// Argo numbers a node's tries as `(0)`, `(1)` and so on.
fn without_argo_tries(node: &str) -> String {
    let is_try = |piece: &str| {
        piece.strip_suffix(')').is_some_and(|number| !number.is_empty() && number.bytes().all(|it| it.is_ascii_digit()))
    };
    let mut kept = String::new();
    for piece in node.split_inclusive(')') {
        kept += piece.rsplit_once('(').filter(|(_, end)| is_try(end)).map_or(piece, |(before, _)| before);
    }
    kept
}

/// Takes off a CronWorkflow's time in seconds, or the five characters that Kubernetes generates.
fn without_run_suffix(name: &str) -> &str {
    let is_time = |suffix: &str| suffix.len() == 10 && suffix.bytes().all(|it| it.is_ascii_digit());
    name.rsplit_once('-')
        .filter(|(_, suffix)| is_time(suffix) || looks_generated(suffix))
        .map_or(name, |(stem, _)| stem)
}
