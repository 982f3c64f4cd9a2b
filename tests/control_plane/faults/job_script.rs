//! Jobs with known endings. The real controllers create, count and remove their pods, and the test plays the kubelet.

use std::time::Duration;

use futures::future::join_all;
use jiff::Timestamp;
use podherd::api::TaskState::{self, Failed, Killed, Succeeded};
use serde_json::{Value, json};
use tokio::time::sleep;

use self::{Cleanup::*, Fate::*};
use super::{
    pod_script::{PodScript, Step},
    world::{Ledger, World},
};
use crate::support::{jobs::*, pods::merged, record::ending_of, *};

/// A Job's tries, each with the pods that run side by side. One with several such pods is indexed.
type Shape = &'static [&'static [Fate]];

pub const SHAPES: [Shape; 6] = [
    &[&[Succeeds]],
    &[&[Fails], &[Succeeds]],
    &[&[Fails]],
    &[&[Succeeds, Succeeds, Succeeds]],
    &[&[Succeeds, IsEvicted, Succeeds]],
    &[&[IsEvicted]],
];
const CLEANUPS: [Cleanup; 3] = [Never, OfPods, TimeToLiveZero];
const POLL: Duration = Duration::from_millis(200);
/// So that a Job's steps fall on both sides of a fault.
const MAX_PAUSE_MS: u64 = 600;

#[derive(Clone, Copy, PartialEq)]
pub enum Fate {
    Succeeds,
    Fails,
    /// It exits 0 on SIGTERM, which Kubernetes counts as a success.
    IsEvicted,
}

#[derive(Clone, Copy, PartialEq)]
enum Cleanup {
    Never,
    /// Each is deleted once it has ended, as by the pod garbage collector.
    OfPods,
    TimeToLiveZero,
}

pub struct JobScript {
    name: String,
    shape: Shape,
    cleanup: Cleanup,
    leaves_selector: bool,
    rng: fastrand::Rng,
}

impl Fate {
    fn ending(self) -> (TaskState, &'static str) {
        match self {
            Succeeds => (Succeeded, "Completed"),
            Fails => (Failed, "Error"),
            IsEvicted => (Killed, "Evicted"),
        }
    }

    fn is_deleted(self, cleanup: Cleanup) -> bool {
        self == IsEvicted || cleanup == OfPods
    }

    fn steps(self, cleanup: Cleanup) -> Vec<Step> {
        let (run, succeed) = (Step::Report("Running", None, None), Step::Report("Succeeded", Some(0), None));
        let mut steps = match self {
            Succeeds => vec![run, succeed],
            Fails => vec![run, Step::Report("Failed", Some(3), None)],
            IsEvicted => vec![run, Step::Evict, succeed],
        };
        steps.extend(self.is_deleted(cleanup).then_some(Step::Delete { grace_seconds: 0 }));
        steps
    }
}

impl JobScript {
    /// Consecutive numbers go through each shape with each clean-up.
    pub fn new(number: usize, mut rng: fastrand::Rng) -> Self {
        let shape = SHAPES[number % SHAPES.len()];
        let cleanup = CLEANUPS[(number + number / SHAPES.len()) % CLEANUPS.len()];
        Self { name: format!("job-{number}"), shape, cleanup, leaves_selector: rng.u8(..8) == 0, rng }
    }

    pub fn is_retried(&self) -> bool {
        self.shape.len() > 1
    }

    pub async fn play(mut self, world: &World) {
        let last_try = self.shape[self.shape.len() - 1];
        let deciding = last_try.iter().find(|fate| **fate != Succeeds).unwrap_or(&Succeeds);
        let job = create(world, &self.name, self.spec(), deciding.ending(), self.leaves_selector).await;
        if self.leaves_selector {
            world.cluster.insist("PATCH", &path(&job), json!({"metadata": {"labels": {"team": "b"}}})).await.unwrap();
        }

        let mut pods = Vec::new();
        for fates in self.shape {
            let new_pods = within("a Job's pods", new_pods(world, &job, &pods, fates.len())).await;
            world.jobs.update_life(&job, |life| {
                life.undisturbed_until.get_or_insert_with(Timestamp::now);
                life.deciding_pods = new_pods.iter().map(|pod| uid(pod).into()).collect();
            });
            let cleanup = self.cleanup;
            let plays = new_pods
                .into_iter()
                .zip(*fates)
                .map(|(pod, fate)| play_pod(world, pod, *fate, cleanup, self.rng.fork()));
            pods.extend(join_all(plays).await);
        }

        if self.cleanup == TimeToLiveZero {
            let staying = pods.iter().filter(|pod| world.tasks.life(pod).removal.is_none());
            let removals = staying.map(|pod| note_removal(world, &world.tasks, pod));
            tokio::join!(join_all(removals), note_removal(world, &world.jobs, &job));
        } else {
            within("a Job's end", until_finished(world, &job)).await;
        }
        let lives = Vec::from_iter(pods[pods.len() - last_try.len()..].iter().map(|pod| world.tasks.life(pod)));
        let last_exit = lives.iter().filter_map(|life| Some(life.ended.as_ref()?.start)).max().unwrap();
        let work_done: Option<Vec<_>> = lives.iter().map(|life| life.work_done).collect();
        world.jobs.update_life(&job, |life| {
            life.ended = Some(last_exit..Timestamp::now());
            life.work_done = work_done.and_then(|times| times.into_iter().max());
        });
    }

    fn spec(&self) -> Value {
        let width = self.shape[0].len();
        json!({
            "completions": width,
            "parallelism": width,
            "completionMode": if width > 1 { "Indexed" } else { "NonIndexed" },
            "backoffLimit": self.shape.len() - 1,
            // Otherwise the controller races the evicted pod's exit, and may count it as a failure.
            "podReplacementPolicy": "Failed",
            "ttlSecondsAfterFinished": (self.cleanup == TimeToLiveZero).then_some(0),
        })
    }
}

/// Creates a Job and deletes it before it has a pod.
pub async fn marker(world: &World) -> Value {
    let job = create(world, &unique("marker"), json!({"suspend": true}), (Killed, "Deleted"), false).await;
    let began = Timestamp::now();
    world.cluster.insist("DELETE", &path(&job), json!({"propagationPolicy": "Background"})).await;
    world.jobs.update_life(&job, |life| {
        life.undisturbed_until = Some(began);
        life.ended = Some(began..Timestamp::now());
    });
    job
}

async fn create(
    world: &World,
    name: &str,
    spec: Value,
    (state, reason): (TaskState, &str),
    leaves_selector: bool,
) -> Value {
    let labelled = json!({"metadata": {"labels": {"team": "a"}}});
    let template = merged(json!({"template": labelled}), pod_spec(json!({"nodeName": "nowhere"})));
    let manifest = merged(job("default", name, "true", merged(template, spec)), labelled);
    let job = world.cluster.insist_on_creating(&manifest).await;
    world.note_version(version(&job));
    world.jobs.recent_keys.lock().push(name.into());
    world.jobs.note_creation(&job, ending_of(state, reason), leaves_selector);
    job
}

async fn play_pod(world: &World, pod: Value, fate: Fate, cleanup: Cleanup, mut rng: fastrand::Rng) -> Value {
    let mut script = PodScript::adopt(world, pod, fate.ending(), fate.steps(cleanup));
    while !script.steps.is_empty() {
        sleep(Duration::from_millis(rng.u64(..MAX_PAUSE_MS))).await;
        script.step(world).await;
    }
    // The Job's finalizer holds it until the controller has counted it.
    if fate.is_deleted(cleanup) {
        note_removal(world, &world.tasks, &script.pod).await;
    }
    script.pod
}

/// Waits until the Job has `count` pods beside the `known`.
async fn new_pods(world: &World, job: &Value, known: &[Value], count: usize) -> Vec<Value> {
    let path = format!("/api/v1/namespaces/default/pods?resourceVersion=0&labelSelector=job-name%3D{}", name(job));
    loop {
        let list = world.cluster.insist("GET", &path, Value::Null).await.unwrap();
        let new = list["items"].as_array().unwrap().iter().filter(|pod| known.iter().all(|it| uid(it) != uid(pod)));
        let new = Vec::from_iter(new.map(|pod| merged(pod.clone(), json!({"apiVersion": "v1", "kind": "Pod"}))));
        if new.len() == count {
            return new;
        }
        sleep(POLL).await;
    }
}

async fn until_finished(world: &World, job: &Value) {
    let is_final = |condition: &Value| condition["type"] == "Complete" || condition["type"] == "Failed";
    loop {
        let job = world.cluster.insist("GET", &path(job), Value::Null).await.unwrap();
        if job["status"]["conditions"].as_array().is_some_and(|conditions| conditions.iter().any(is_final)) {
            return;
        }
        sleep(POLL).await;
    }
}

/// Waits for a controller to remove the object, and notes between which versions it did.
async fn note_removal(world: &World, ledger: &Ledger, object: &Value) {
    let mut existed_at = version(object);
    let polling = async {
        loop {
            let present = world.latest_version.get();
            match world.cluster.try_request("GET", &path(object), &Value::Null).await {
                Ok(found) => existed_at = present.max(version(&found)),
                Err((404, _)) => return,
                Err(_) => {}
            }
            sleep(POLL).await;
        }
    };
    within("a removal", polling).await;
    let gone_at = world.cluster.current_version().await;
    world.note_version(gone_at);
    ledger.update_life(object, |life| life.removal = Some(existed_at + 1..=gone_at));
}
