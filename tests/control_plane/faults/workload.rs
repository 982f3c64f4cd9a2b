//! Pods with known endings. The test plays their kubelet, a few steps at a time.

use std::collections::VecDeque;

use jiff::Timestamp;
use podherd::api::TaskState::{self, Failed, Killed, Succeeded};
use serde_json::{Value, json};

use super::World;
use crate::support::{pods::*, record::Life, *};

pub const SELECTOR: &str = "team=a";
/// How many pods are under way at once, and how many of them take a step together.
const UNDER_WAY: usize = 12;
const TOGETHER: usize = 4;

#[derive(Clone, Copy)]
enum Step {
    Create {
        ending: (TaskState, &'static str),
        has_sidecar: bool,
        leaves_selector: bool,
    },
    /// The phase, and the exit codes of the main container and the sidecar. `None` runs.
    Report(&'static str, Option<i32>, Option<i32>),
    Relabel,
    Evict,
    Delete {
        grace_seconds: u32,
    },
}

/// What happens under one pod name.
struct Script {
    pod: Value,
    steps: VecDeque<Step>,
}

pub struct Workload {
    rng: fastrand::Rng,
    scripts: Vec<Script>,
}

fn steps_of_any_kind(rng: &mut fastrand::Rng) -> Vec<Step> {
    use Step::*;
    let create = |ending| Create { ending, has_sidecar: false, leaves_selector: false };
    let (run, remove) = (Report("Running", None, None), Delete { grace_seconds: 0 });
    let (completed, succeed) = ((Succeeded, "Completed"), Report("Succeeded", Some(0), None));
    match rng.u8(..8) {
        0 => vec![create(completed), run, succeed],
        1 => vec![create(completed), run, Report("Running", Some(0), None), succeed, remove],
        2 => vec![create((Failed, "Error")), run, Report("Failed", Some(3), None), remove],
        3 => vec![
            Create { ending: completed, has_sidecar: true, leaves_selector: false },
            run,
            Report("Running", Some(0), None),
            Delete { grace_seconds: 30 },
            Report("Failed", Some(0), Some(143)),
            remove,
        ],
        4 => vec![create((Killed, "Evicted")), run, Evict, succeed, remove],
        5 => vec![create((Killed, "Deleted")), run, remove],
        6 => vec![create((Killed, "Deleted")), run, remove, create(completed), run, succeed, remove],
        _ => {
            vec![Create { ending: completed, has_sidecar: false, leaves_selector: true }, run, Relabel, succeed, remove]
        }
    }
}

impl Workload {
    pub fn new(mut rng: fastrand::Rng, pods: usize) -> Self {
        let (mut scripts, mut planned) = (Vec::new(), 0);
        while planned < pods {
            let steps = steps_of_any_kind(&mut rng);
            planned += steps.iter().filter(|step| matches!(step, Step::Create { .. })).count();
            scripts.push(Script::new(&format!("pod-{}", scripts.len()), steps));
        }
        scripts.reverse();
        Self { rng, scripts }
    }

    pub fn steps_left(&self) -> usize {
        self.scripts.iter().map(|script| script.steps.len()).sum()
    }

    pub async fn play(&mut self, world: &World, mut steps: usize) {
        while steps > 0 && !self.scripts.is_empty() {
            let first = self.scripts.len().saturating_sub(UNDER_WAY);
            let under_way = &mut self.scripts[first..];
            self.rng.shuffle(under_way);
            let taken = under_way.iter_mut().take(steps.min(TOGETHER)).map(|script| script.step(world));
            steps -= futures::future::join_all(taken).await.len();
            self.scripts.retain(|script| !script.steps.is_empty());
        }
    }
}

/// Creates a pod that succeeds at once and stays. Whoever has its verdict has everything that came before.
pub async fn marker(world: &World) -> String {
    let create = Step::Create { ending: (Succeeded, "Completed"), has_sidecar: false, leaves_selector: false };
    let mut script = Script::new(&unique("marker"), vec![create, Step::Report("Succeeded", Some(0), None)]);
    while !script.steps.is_empty() {
        script.step(world).await;
    }
    uid(&script.pod).into()
}

impl Script {
    fn new(name: &str, steps: Vec<Step>) -> Self {
        Self { pod: task_on("nowhere", "default", name), steps: steps.into() }
    }

    async fn step(&mut self, world: &World) {
        let (step, path, began) = (self.steps.pop_front().unwrap(), path(&self.pod), Timestamp::now());
        let cluster = &world.cluster;
        match step {
            Step::Create { ending, has_sidecar, leaves_selector } => {
                let name = name(&self.pod).to_owned();
                let sidecars = Vec::from_iter(has_sidecar.then(|| container("istio-proxy", "")));
                let extra = json!({"metadata": {"labels": {"team": "a"}}, "spec": {"containers": sidecars}});
                let manifest = merged(task_on("nowhere", "default", &name), extra);
                self.pod = match insist(cluster, "POST", "/api/v1/namespaces/default/pods", manifest).await {
                    Some(pod) => pod,
                    None => insist(cluster, "GET", &path, Value::Null).await.unwrap(),
                };
                world.recent_keys.lock().push(name.clone());
                let life = Life { name, created: Timestamp::now(), ending, leaves_selector, deletion: None };
                world.record.lock().lives.insert(uid(&self.pod).into(), life);
            }
            Step::Report(phase, main, sidecar) => {
                let states = [("worker", main), ("istio-proxy", sidecar)];
                let states = states.map(|(name, code)| (name, code.map_or_else(running, exited)));
                let mut status = status(phase, &states[..self.pod["spec"]["containers"].as_array().unwrap().len()]);
                // They would replace the `DisruptionTarget`.
                status.as_object_mut().unwrap().remove("conditions");
                insist(cluster, "PATCH", &format!("{path}/status"), json!({"status": status})).await.unwrap();
            }
            Step::Relabel => {
                insist(cluster, "PATCH", &path, json!({"metadata": {"labels": {"team": "b"}}})).await.unwrap();
            }
            Step::Evict => {
                let metadata = json!({"name": name(&self.pod)});
                let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata});
                insist(cluster, "POST", &format!("{path}/eviction"), eviction).await.unwrap();
            }
            Step::Delete { grace_seconds } => {
                insist(cluster, "DELETE", &path, json!({"gracePeriodSeconds": grace_seconds})).await;
                let mut record = world.record.lock();
                let deletion = &mut record.lives.get_mut(uid(&self.pod)).unwrap().deletion;
                deletion.get_or_insert(began..began).end = Timestamp::now();
            }
        }
    }
}

/// Repeats a request until the API server takes it. `None` where an earlier try turns out to have worked.
async fn insist(cluster: &Cluster, method: &str, path: &str, body: Value) -> Option<Value> {
    eventually(&format!("{method} {path}"), async || match cluster.try_request(method, path, &body).await {
        Ok(answer) => Some(Some(answer)),
        Err((404, _)) if method == "DELETE" => Some(None),
        Err((409, problem)) if problem.contains("already exists") => Some(None),
        Err(_) => None,
    })
    .await
}
