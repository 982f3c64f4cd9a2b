//! Pods with known endings. The test plays their kubelet, a step at a time.

use std::collections::VecDeque;

use jiff::Timestamp;
use podherd::api::TaskState::{self, Failed, Killed, Succeeded};
use serde_json::{Value, json};

use super::world::World;
use crate::support::{
    pods::*,
    record::{Versions, ending_of},
    *,
};

#[derive(Clone, Copy)]
pub enum Step {
    Create((TaskState, &'static str), Variety),
    /// The phase, and the exit codes of the main container and the sidecar. `None` runs.
    Report(&'static str, Option<i32>, Option<i32>),
    /// The phase turns `Failed` for this cause.
    Fail(Cause),
    Relabel,
    Evict,
    DeleteNode,
    Delete {
        grace_seconds: u32,
    },
}

#[derive(Clone, Copy, PartialEq)]
pub enum Variety {
    Plain,
    HasSidecar,
    HasDeadline,
    HasOwnNode,
    LeavesSelector,
}

#[derive(Clone, Copy)]
pub enum Cause {
    Deadline,
    NodePressure,
    NodeGone,
}

/// What happens under one pod name.
pub struct PodScript {
    pub pod: Value,
    pub steps: VecDeque<Step>,
}

pub fn steps_of_any_kind(rng: &mut fastrand::Rng) -> Vec<Step> {
    use self::{Step::*, Variety::*};
    let create = |ending| Create(ending, Plain);
    let (run, remove) = (Report("Running", None, None), Delete { grace_seconds: 0 });
    let (completed, succeed) = ((Succeeded, "Completed"), Report("Succeeded", Some(0), None));
    match rng.u8(..11) {
        0 => vec![create(completed), run, succeed],
        1 => vec![create(completed), run, Report("Running", Some(0), None), succeed, remove],
        2 => vec![create((Failed, "Error")), run, Report("Failed", Some(3), None), remove],
        3 => vec![
            Create(completed, HasSidecar),
            run,
            Report("Running", Some(0), None),
            Delete { grace_seconds: 30 },
            Report("Failed", Some(0), Some(143)),
            remove,
        ],
        4 => vec![create((Killed, "Evicted")), run, Evict, succeed, remove],
        5 => vec![create((Killed, "Deleted")), run, remove],
        6 => vec![create((Killed, "Deleted")), run, remove, create(completed), run, succeed, remove],
        7 => vec![Create((Failed, "DeadlineExceeded"), HasDeadline), run, Fail(Cause::Deadline), remove],
        8 => vec![create((Killed, "NodePressure")), run, Fail(Cause::NodePressure), remove],
        9 => vec![Create((Killed, "NodeLost"), HasOwnNode), run, DeleteNode, Fail(Cause::NodeGone), remove],
        _ => vec![Create(completed, LeavesSelector), run, Relabel, succeed, remove],
    }
}

impl Cause {
    /// What the kubelet or the pod garbage collector writes. A container that the kubelet stops exits 0.
    fn status(self) -> Value {
        let stopped = status("Failed", &[("worker", exited(0))]);
        let disruption = |reason| json!([{"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": now()}]);
        match self {
            Self::Deadline => merged(stopped, json!({"reason": "DeadlineExceeded"})),
            Self::NodePressure => {
                let (message, conditions) =
                    ("The node was low on resource: memory.", disruption("TerminationByKubelet"));
                merged(stopped, json!({"reason": "Evicted", "message": message, "conditions": conditions}))
            }
            Self::NodeGone => json!({"phase": "Failed", "conditions": disruption("DeletionByPodGC")}),
        }
    }
}

impl PodScript {
    pub fn new(name: &str, steps: Vec<Step>) -> Self {
        Self { pod: task_on("nowhere", "default", name), steps: steps.into() }
    }

    /// For a pod that its Job has created.
    pub fn adopt(world: &World, pod: Value, (state, reason): (TaskState, &str), steps: Vec<Step>) -> Self {
        world.tasks.note_creation(&pod, ending_of(state, reason), false);
        Self { pod, steps: steps.into() }
    }

    pub async fn step(&mut self, world: &World) {
        let (step, began) = (self.steps.pop_front().unwrap(), Timestamp::now());
        let has_ended = matches!(self.pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
        if has_ended || matches!(step, Step::Create(..) | Step::Report(_, None, None) | Step::Relabel) {
            return self.take(world, step).await;
        }
        world.tasks.update_life(&self.pod, |life| _ = life.undisturbed_until.get_or_insert(began));
        self.take(world, step).await;
        world.tasks.update_life(&self.pod, |life| life.ended = Some(began..Timestamp::now()));
    }

    async fn take(&mut self, world: &World, step: Step) {
        let (path, cluster) = (path(&self.pod), &world.cluster);
        match step {
            Step::Create(ending, variety) => self.create(world, ending, variety).await,
            Step::Report(phase, main, sidecar) => {
                let states = [("worker", main), ("istio-proxy", sidecar)];
                let states = states.map(|(name, code)| (name, code.map_or_else(running, exited)));
                let mut status = status(phase, &states[..self.pod["spec"]["containers"].as_array().unwrap().len()]);
                // They would replace the `DisruptionTarget`.
                status.as_object_mut().unwrap().remove("conditions");
                let began = Timestamp::now();
                let write = self.report(world, status).await;
                if main.is_some() && self.pod["metadata"]["deletionTimestamp"].is_null() {
                    world.tasks.update_life(&self.pod, |life| {
                        life.exits.push(write);
                        if main == Some(0) {
                            life.work_done.get_or_insert(began);
                        }
                    });
                }
            }
            Step::Fail(cause) => _ = self.report(world, cause.status()).await,
            Step::Relabel => {
                cluster.insist("PATCH", &path, json!({"metadata": {"labels": {"team": "b"}}})).await.unwrap();
            }
            Step::Evict => {
                let metadata = json!({"name": name(&self.pod)});
                let eviction = json!({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": metadata});
                cluster.insist("POST", &format!("{path}/eviction"), eviction).await.unwrap();
            }
            Step::DeleteNode => {
                cluster.insist("DELETE", &format!("/api/v1/nodes/{}", name(&self.pod)), Value::Null).await;
            }
            Step::Delete { grace_seconds } => self.delete(world, grace_seconds).await,
        }
    }

    async fn create(&mut self, world: &World, (state, reason): (TaskState, &str), variety: Variety) {
        let name = name(&self.pod).to_owned();
        let spec = match variety {
            Variety::Plain | Variety::LeavesSelector => json!({}),
            Variety::HasSidecar => json!({"containers": [container("istio-proxy", "")]}),
            Variety::HasDeadline => json!({"activeDeadlineSeconds": 1}),
            Variety::HasOwnNode => {
                let node = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}});
                world.cluster.insist_on_creating(&node).await;
                json!({"nodeName": name})
            }
        };
        let extra = json!({"metadata": {"labels": {"team": "a"}}, "spec": spec});
        self.pod = world.cluster.insist_on_creating(&merged(task_on("nowhere", "default", &name), extra)).await;
        world.note_version(version(&self.pod));
        world.tasks.recent_keys.lock().push(name);
        world.tasks.note_creation(&self.pod, ending_of(state, reason), variety == Variety::LeavesSelector);
    }

    async fn report(&mut self, world: &World, status: Value) -> Versions {
        let (path, first) = (format!("{}/status", path(&self.pod)), world.latest_version.get() + 1);
        self.pod = world.cluster.insist("PATCH", &path, json!({"status": status})).await.unwrap();
        world.note_version(version(&self.pod));
        first..=version(&self.pod)
    }

    async fn delete(&self, world: &World, grace_seconds: u32) {
        let first = world.latest_version.get() + 1;
        let last = match world
            .cluster
            .insist("DELETE", &path(&self.pod), json!({"gracePeriodSeconds": grace_seconds}))
            .await
        {
            Some(deleted) => version(&deleted),
            None => world.cluster.current_version().await,
        };
        world.note_version(last);
        world.tasks.update_life(&self.pod, |life| life.removal = (grace_seconds == 0).then_some(first..=last));
    }
}
