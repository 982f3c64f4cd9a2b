//! Weighing the evidence: the table in docs/verdicts.md.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::{Evidence, Profile, Roles, evidence::SeenExit};
use crate::{
    api::{Fault, TaskState},
    model::{Container, Phase, Pod, State, Text},
};

/// How a task ends, in a person's terms.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    /// A `TaskState`.
    pub state: i32,
    pub reason: Text,
    /// A `Fault`.
    pub fault: i32,
    pub message: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The container that decided, if one did.
    pub container: Text,
    pub exit_code: Option<i32>,
    pub time: Option<Timestamp>,
    /// An outside cause ended the task, so it passed through `TERMINATING`.
    pub was_interrupted: bool,
}

impl Outcome {
    fn new(state: TaskState, reason: &str, fault: Fault, what: &str, detail: &str) -> Self {
        let message = if detail.is_empty() { what.into() } else { format!("{what}: {detail}") };
        Self { state: state.into(), reason: reason.into(), fault: fault.into(), message }
    }

    fn succeeded(what: &str, detail: &str) -> Self {
        Self::new(TaskState::Succeeded, "Completed", Fault::Unspecified, what, detail)
    }

    pub fn failed(reason: &str, fault: Fault, what: &str, detail: &str) -> Self {
        Self::new(TaskState::Failed, reason, fault, what, detail)
    }

    pub fn killed(reason: &str, fault: Fault, what: &str, detail: &str) -> Self {
        Self::new(TaskState::Killed, reason, fault, what, detail)
    }

    pub fn is_success(&self) -> bool {
        self.state == TaskState::Succeeded as i32
    }
}

impl Verdict {
    pub fn lost() -> Self {
        let what = "the pod disappeared while podherd could not watch, so its outcome is unknown";
        Self::bare(Outcome::new(TaskState::Lost, "PodNotFound", Fault::Unknown, what, ""))
    }

    fn bare(outcome: Outcome) -> Self {
        Self { outcome, container: Text::default(), exit_code: None, time: None, was_interrupted: false }
    }

    fn by(seen: &SeenExit, outcome: Outcome) -> Self {
        Self {
            container: seen.container.clone(),
            exit_code: Some(seen.exit.code),
            time: seen.exit.finished,
            ..Self::bare(outcome)
        }
    }
}

/// One version of a pod, with all that is known about it.
pub struct Case<'a> {
    pub pod: &'a Pod,
    pub roles: &'a Roles<'a>,
    pub profile: &'a Profile,
    pub evidence: &'a Evidence,
}

impl Case<'_> {
    /// The verdict if the task ended now. `None` while nothing points to one.
    pub fn verdict(&self) -> Option<Verdict> {
        let own_exits = || self.evidence.exits.iter().filter(|seen| self.evidence.came_first(seen));
        let failure = own_exits().find_map(|seen| Some(Verdict::by(seen, self.failure(seen)?)));
        let success = || {
            let last = own_exits().rfind(|seen| self.roles.mains().any(|main| main.name == seen.container))?;
            let all_exited = self.roles.mains().all(|main| own_exits().any(|seen| seen.container == main.name));
            let what = format!("container {} exited 0", last.container);
            all_exited.then(|| Verdict::by(last, Outcome::succeeded(&what, &last.exit.message)))
        };
        failure.or_else(success).or_else(|| self.interruption()).or_else(|| self.by_phase())
    }

    /// Whether the task's work has stopped, so that its verdict is due.
    pub fn is_over(&self) -> bool {
        let exits = &self.evidence.exits;
        let has_ended = |main: &Container| {
            // A container that would be restarted is not, once the pod is being stopped.
            exits.iter().any(|seen| seen.container == main.name)
                || main.exit().is_some() && self.evidence.cause().is_some()
        };
        let never_starts = exits.iter().any(|seen| seen.is_init && self.failure(seen).is_some())
            && !self.roles.mains().any(Container::is_running);
        self.pod.phase.is_terminal()
            || never_starts
            || self.roles.mains().next().is_some() && self.roles.mains().all(has_ended)
    }

    fn failure(&self, seen: &SeenExit) -> Option<Outcome> {
        let (exit, code) = (&seen.exit, seen.exit.code);
        let who = format!("{}container {}", if seen.is_init { "init " } else { "" }, seen.container);
        let failed =
            |reason, fault, what: String| Some(Outcome::failed(reason, fault, &format!("{who} {what}"), &exit.message));
        match code {
            0 if !exit.is_oom_kill() || self.profile.oom_with_exit_zero_succeeds => None,
            _ if exit.is_oom_kill() => {
                let limit =
                    self.pod.container(&seen.container).map(|it| &it.memory_limit).filter(|limit| !limit.is_empty());
                let limit = limit.map_or("with no memory limit of its own".into(), |limit| {
                    format!("at its memory limit of {limit}")
                });
                let what = if code == 0 { "exited 0, but one of its processes was" } else { "was" };
                failed("OOMKilled", Fault::User, format!("{what} OOM-killed {limit}"))
            }
            _ if exit.is_start_error() => failed(
                if seen.is_init { "InitContainerFailed" } else { "StartError" },
                Fault::User,
                "could not be started".into(),
            ),
            _ if seen.is_init => failed("InitContainerFailed", Fault::User, format!("exited with code {code}")),
            137 | 143 => {
                let signal = if code == 137 { "SIGKILL" } else { "SIGTERM" };
                failed(
                    "Signaled",
                    Fault::Unknown,
                    format!("died of {signal} (exit code {code}), with no cause on record"),
                )
            }
            _ => failed("Error", Fault::User, format!("exited with code {code}")),
        }
    }

    fn interruption(&self) -> Option<Verdict> {
        let main_exits = || self.roles.mains().filter_map(Container::exit).filter(|exit| !exit.is_lost());
        let ending = Verdict {
            // Among several, the code of one that was cut short says more than a 0.
            exit_code: main_exits().map(|exit| exit.code).min_by_key(|code| *code == 0),
            time: main_exits().filter_map(|exit| exit.finished).max(),
            ..Verdict::lost()
        };
        if let Some(cause) = self.evidence.cause() {
            let was_refused = cause.began.is_none() && cause.origin == super::cause::Origin::Status;
            return Some(Verdict { outcome: cause.outcome.clone(), was_interrupted: !was_refused, ..ending });
        }
        let lost = self.evidence.exits.iter().find(|seen| seen.exit.is_lost())?;
        let what = format!("the node {} lost track of container {}", self.pod.node, lost.container);
        let outcome = Outcome::killed("NodeLost", Fault::Infrastructure, &what, &lost.exit.message);
        Some(Verdict { outcome, container: lost.container.clone(), ..ending })
    }

    /// The last resort, for a pod whose containers say nothing that counts.
    fn by_phase(&self) -> Option<Verdict> {
        let contradicts = |main: &Container| match &main.state {
            State::Terminated(exit) => exit.code != 0 || exit.is_oom_kill() || main.restarts_after(exit),
            State::Waiting { .. } => true,
            State::Running { .. } | State::Unreported => false,
        };
        let outcome = match self.pod.phase {
            Phase::Succeeded if !self.roles.mains().any(contradicts) => {
                Outcome::succeeded("the pod's phase is Succeeded", "")
            }
            phase @ (Phase::Succeeded | Phase::Failed) => {
                let said: Vec<&str> =
                    [&*self.pod.reason, &*self.pod.message].into_iter().filter(|text| !text.is_empty()).collect();
                let what =
                    format!("the pod's phase is {}, and no main container's exit accounts for it", phase.as_str());
                Outcome::failed("Unknown", Fault::Unknown, &what, &said.join(": "))
            }
            _ => return None,
        };
        Some(Verdict::bare(outcome))
    }
}
