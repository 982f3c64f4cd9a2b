//! An engine with a clock that the test moves, and pods written by hand.

use std::{path::PathBuf, sync::Arc};

use jiff::Timestamp;
use podherd::{
    api::{Fault, Task, TaskState},
    app::config::{self, Config},
    cluster::wire::{Decoder, Encoded, WireObject},
    engine::{Effect, Engine, Watched},
    explain::{InputItem, InputObject},
    model::{self, Listing, Update},
    task::{DueDeletion, Rules, TailRequest},
    work::Change,
};
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

pub use crate::pods::merged;

const START: i64 = 1_800_000_000;

pub fn rules(config: &str) -> Arc<Rules> {
    Config::parse(config).unwrap().rules().unwrap().into()
}

pub fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}

pub fn trace_path(name: &str) -> PathBuf {
    [env!("CARGO_MANIFEST_DIR"), "tests/traces", name].iter().collect()
}

pub fn trace(name: &str) -> Vec<Value> {
    let text = std::fs::read_to_string(trace_path(&format!("{name}.jsonl"))).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

pub struct Stage {
    pub engine: Engine,
    published: Vec<Change>,
    pub tail_requests: Vec<TailRequest>,
    pub decoder: Decoder,
    pub now: Timestamp,
}

impl Stage {
    pub fn new(config: &str) -> Self {
        Self::with(rules(config))
    }

    pub fn with(rules: Arc<Rules>) -> Self {
        let decoder = config::decoder(&rules);
        let mut stage = Self {
            engine: Engine::new("east", &[], rules, at(0)),
            published: Vec::new(),
            tail_requests: Vec::new(),
            decoder,
            now: at(0),
        };
        stage.update::<model::Event>(Update::Listed(Listing::default()));
        stage.update::<model::Node>(Update::Listed(Listing::default()));
        stage.update::<model::Pod>(Update::Listed(Listing::default()));
        stage
    }

    pub fn update<K: Watched>(&mut self, update: Update<K>) -> &mut Self {
        let effects = self.engine.apply(None, [update], self.now);
        self.carry_out(effects)
    }

    /// The watch on this kind breaks.
    pub fn interrupt<K: Watched>(&mut self) -> &mut Self {
        self.update::<K>(Update::Interrupted)
    }

    pub fn catch_up<K: Watched>(&mut self) -> &mut Self {
        self.update::<K>(Update::CaughtUp)
    }

    pub fn carry_out(&mut self, effects: Vec<Effect>) -> &mut Self {
        for effect in effects {
            match effect {
                Effect::Publish(change) => self.published.push(change),
                Effect::KeepTail(request) => self.tail_requests.push(request),
                _ => {}
            }
        }
        self
    }

    /// What was published since the last call.
    pub fn take_changes(&mut self) -> Vec<Change> {
        std::mem::take(&mut self.published)
    }

    pub fn show(&mut self, object: Value) -> &mut Self {
        self.apply(&object, false)
    }

    pub fn delete(&mut self, object: Value) -> &mut Self {
        self.apply(&object, true)
    }

    /// The pod is missing from a relist.
    pub fn vanish(&mut self) -> &mut Self {
        self.update::<model::Pod>(Update::Vanished("uid-1".into()))
    }

    pub fn advance_to(&mut self, second: i64) -> &mut Self {
        self.now = at(second);
        if self.engine.next_alarm().is_some_and(|alarm| alarm <= self.now) {
            let effects = self.engine.tick(self.now);
            self.carry_out(effects);
        }
        self
    }

    pub fn task(&self) -> Task {
        self.engine.tracker().get("uid-1").expect("the pod should be a task").task()
    }

    pub fn outcome(&self) -> (TaskState, String) {
        let task = self.task();
        (task.state(), task.reason)
    }

    #[track_caller]
    pub fn is(&mut self, state: TaskState, reason: &str) -> &mut Self {
        assert_eq!(self.outcome(), (state, reason.into()), "{}", self.task().message);
        self
    }

    /// Also checks the fault, and that the message contains `text`.
    #[track_caller]
    pub fn ends(&mut self, state: TaskState, reason: &str, fault: Fault, text: &str) -> Task {
        let task = self.is(state, reason).task();
        assert_eq!((task.fault(), task.retryable), (fault, fault == Fault::Infrastructure));
        assert!(task.message.contains(text), "{:?} lacks {text:?}", task.message);
        task
    }

    pub fn due_deletion(&self) -> Option<&DueDeletion> {
        self.engine.tracker().due_deletions().get("uid-1")
    }

    pub fn decode<K: WireObject>(&self, object: &Value) -> K {
        self.decoder.decode(&Encoded::json(&serde_json::value::to_raw_value(object).unwrap())).unwrap()
    }

    fn apply(&mut self, object: &Value, is_deleted: bool) -> &mut Self {
        let object = match object["kind"].as_str().unwrap() {
            "Pod" => InputObject::Pod(Box::new(self.decode(object))),
            "Job" => InputObject::Job(Box::new(self.decode(object))),
            "Node" => InputObject::Node(self.decode(object)),
            "Event" => InputObject::Event(self.decode(object)),
            _ => InputObject::Service(self.decode(object)),
        };
        self.play(InputItem { object, is_deleted, is_ordered: true })
    }

    pub fn play(&mut self, item: InputItem) -> &mut Self {
        match item.object {
            InputObject::Pod(pod) => self.change(*pod, item.is_deleted),
            InputObject::Node(node) => self.change(node, item.is_deleted),
            InputObject::Event(event) => self.change(event, item.is_deleted),
            InputObject::Service(service) => self.change(service, item.is_deleted),
            InputObject::Job(job) => self.change(*job, item.is_deleted),
            InputObject::Skipped(note) => panic!("{note}"),
        }
    }

    fn change<K: Watched>(&mut self, object: K, is_deleted: bool) -> &mut Self {
        self.update(if is_deleted { Update::Deleted(object) } else { Update::Applied(object) })
    }
}

/// A stage on which `pod` is the first thing seen, a while after its exits.
pub fn cold(pod: Value) -> Stage {
    let mut stage = Stage::new("");
    stage.advance_to(200).show(pod);
    stage
}

/// A stage that has seen the worker run.
pub fn warm() -> Stage {
    let mut stage = Stage::new("");
    stage.show(worker("Running", running())).advance_to(100);
    stage
}

pub fn at(second: i64) -> Timestamp {
    Timestamp::from_second(START + second).unwrap()
}

pub fn waiting(reason: &str) -> Value {
    json!({"waiting": {"reason": reason}})
}

pub fn running() -> Value {
    json!({"running": {"startedAt": at(5)}})
}

/// An exit at second 100.
pub fn exited(code: i32) -> Value {
    ended(code, if code == 0 { "Completed" } else { "Error" }, 100)
}

pub fn ended(code: i32, reason: &str, second: i64) -> Value {
    json!({"terminated": {"exitCode": code, "reason": reason, "startedAt": at(5), "finishedAt": at(second)}})
}

pub fn lost() -> Value {
    json!({"terminated": {"exitCode": 137, "reason": "ContainerStatusUnknown", "startedAt": null, "finishedAt": null}})
}

/// A pod that was created at second 0 and taken up by the kubelet of `n1` at second 2.
/// Containers whose name begins with `init` are init containers.
pub fn pod(phase: &str, containers: &[(&str, Value)]) -> Value {
    let each = |is_init: bool, with_state: bool| -> Vec<Value> {
        let chosen = containers.iter().filter(|(name, _)| name.starts_with("init") == is_init);
        chosen
            .map(|(name, state)| {
                if with_state { json!({"name": name, "state": state}) } else { json!({"name": name, "image": "app:1"}) }
            })
            .collect()
    };
    json!({
        "kind": "Pod",
        "metadata": {"namespace": "batch", "name": "job", "uid": "uid-1", "creationTimestamp": at(0)},
        "spec": {"nodeName": "n1", "restartPolicy": "Never", "terminationGracePeriodSeconds": 30, "initContainers": each(true, false), "containers": each(false, false)},
        "status": {"phase": phase, "startTime": at(2), "initContainerStatuses": each(true, true), "containerStatuses": each(false, true)},
    })
}

pub fn worker(phase: &str, state: Value) -> Value {
    pod(phase, &[("worker", state)])
}

/// Changes to a pod, for chaining.
pub trait Edit: Sized {
    fn with(self, extra: Value) -> Value;

    fn set(self, pointer: &str, value: Value) -> Value {
        let mut pod = self.with(json!({}));
        let (parent, key) = pointer.rsplit_once('/').unwrap();
        pod.pointer_mut(parent).unwrap()[key] = value;
        pod
    }

    /// A deletion that began at `second`.
    fn deleted(self, second: i64, grace: i64) -> Value {
        self.with(json!({"metadata": {"deletionTimestamp": at(second + grace), "deletionGracePeriodSeconds": grace}}))
    }

    fn disrupted(self, reason: &str, message: &str, second: i64) -> Value {
        let condition = json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "message": message, "lastTransitionTime": at(second)});
        self.with(json!({"status": {"conditions": [condition]}}))
    }

    fn because(self, reason: &str, message: &str) -> Value {
        self.with(json!({"status": {"reason": reason, "message": message}}))
    }

    fn annotated(self, key: &str, value: &str) -> Value {
        self.with(json!({"metadata": {"annotations": {key: value}}}))
    }

    fn labelled(self, labels: Value) -> Value {
        self.with(json!({"metadata": {"labels": labels}}))
    }

    fn with_condition(self, kind: &str, status: &str, reason: &str, message: &str) -> Value {
        let condition = json!({"type": kind, "status": status, "reason": reason, "message": message, "lastTransitionTime": at(100)});
        self.with(json!({"status": {"conditions": [condition]}}))
    }

    fn on_failure(self) -> Value {
        self.set("/spec/restartPolicy", json!("OnFailure"))
    }
}

impl Edit for Value {
    fn with(self, extra: Value) -> Value {
        merged(self, extra)
    }
}

pub fn node(ready: &str) -> Value {
    json!({"kind": "Node", "metadata": {"name": "n1", "uid": "node-1"}, "status": {"conditions": [{"type": "Ready", "status": ready}]}})
}

pub fn event(reason: &str, message: &str, second: i64) -> Value {
    json!({
        "kind": "Event", "metadata": {"namespace": "batch", "name": reason, "uid": reason},
        "involvedObject": {"kind": "Pod", "uid": "uid-1"}, "reason": reason, "message": message,
        "firstTimestamp": at(second), "lastTimestamp": at(second),
    })
}

/// An Event of the kubelet's about one container.
pub fn container_event(container: &str, reason: &str, message: &str, second: i64) -> Value {
    let name = format!("{reason}.{container}");
    event(reason, message, second).with(json!({
        "metadata": {"name": name, "uid": name},
        "involvedObject": {"fieldPath": format!("spec.containers{{{container}}}")},
        "type": if reason == "Killing" { "Normal" } else { "Warning" },
    }))
}

pub fn killing(container: &str, second: i64) -> Value {
    container_event(container, "Killing", &format!("Stopping container {container}"), second)
}
