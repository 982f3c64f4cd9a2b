//! How a Job's tasks are doing. It is updated one task at a time, since a Job can have a hundred thousand.

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;

use crate::{
    api::{ContainerRole, ContainerState, Task, TaskState},
    model::{Uid, shorten},
    task::{Reason, history},
};

/// The states that a Job enters when the first of its tasks does.
const SHARED_STATES: [TaskState; 3] = [TaskState::Scheduled, TaskState::Starting, TaskState::Running];

#[derive(Default)]
pub struct Pods {
    pub unfinished: BTreeSet<Uid>,
    /// The unfinished tasks that are stuck, and the others that have a reason.
    pub stuck: BTreeMap<Uid, Waiting>,
    pub held_up: BTreeMap<Uid, Waiting>,
    /// The finished tasks whose pod a sidecar keeps alive.
    pub kept_open: BTreeMap<Uid, Waiting>,
    /// When a task first entered each of the shared states.
    pub first_entered: BTreeMap<TaskState, Timestamp>,
    pub last_creation: Option<Timestamp>,
    pub last_end: Option<Timestamp>,
}

#[derive(Clone)]
pub struct Waiting {
    pub reason: Reason,
    pub message: String,
}

impl Pods {
    /// Takes the latest version of one of the Job's tasks.
    pub fn note(&mut self, uid: &Uid, task: &Task) {
        for state in SHARED_STATES {
            if let Some(time) = history::entered(&task.history, state) {
                self.first_entered.entry(state).and_modify(|first| *first = time.min(*first)).or_insert(time);
            }
        }
        self.last_creation = self.last_creation.max(history::entered(&task.history, TaskState::Pending));
        self.stuck.remove(uid);
        self.held_up.remove(uid);
        self.kept_open.remove(uid);

        if task.state().is_terminal() {
            let ended = history::entered(&task.history, task.state());
            self.unfinished.remove(uid);
            self.last_end = self.last_end.max(ended);
            self.kept_open.extend(open_sidecars(task).map(|waiting| (uid.clone(), waiting)));
            return;
        }
        self.unfinished.insert(uid.clone());
        if !task.reason.is_empty() {
            let message = format!("pod {}: {}", task.pod_name, shorten(&task.message, 1024));
            let waiting = Waiting { reason: task.reason.as_str().into(), message };
            let group = if task.stuck { &mut self.stuck } else { &mut self.held_up };
            group.insert(uid.clone(), waiting);
        }
    }
}

/// The Job's controller goes by the pod's phase, which stays Running for as long as a sidecar does.
fn open_sidecars(task: &Task) -> Option<Waiting> {
    if task.pod_deleted || !matches!(task.pod_phase.as_str(), "Pending" | "Running") {
        return None;
    }
    let running = task.containers.iter().filter(|container| {
        matches!(container.role(), ContainerRole::Sidecar | ContainerRole::Helper)
            && matches!(container.state(), ContainerState::Running | ContainerState::Waiting)
    });
    let names = Vec::from_iter(running.map(|container| container.name.as_str())).join(", ");
    if names.is_empty() || !task.started {
        return None;
    }
    let message = format!(
        "the work of pod {pod} has ended ({state}), but {names} keeps the pod and so the Job open; \
         stop it with `podherd shutdown-sidecar -n {namespace} {pod}`, or make it a native sidecar",
        pod = task.pod_name,
        state = task.state().label(),
        namespace = task.namespace,
    );
    Some(Waiting { reason: Reason::WaitingForSidecars, message })
}
