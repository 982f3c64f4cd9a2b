//! What a sidecar's status says about an attempt to stop it.

use std::time::Duration;

use super::{Failure, Reason};
use crate::model::{Container, State, time::friendly};

/// Whether the run that was `asked` to quit has ended by `now`.
///
/// A cache that is behind can show the time before that run, so a difference alone proves nothing.
pub fn has_run_ended(asked: &Container, now: &Container) -> bool {
    if now.restart_count != asked.restart_count {
        return now.restart_count > asked.restart_count;
    }
    let awaits_restart = !now.is_running() && now.last_exit != asked.last_exit;
    now.exit().is_some() || awaits_restart
}

pub fn came_back(sidecar: &Container) -> Failure {
    let exit = sidecar.exit().or(sidecar.last_exit.as_deref());
    let code = exit.map(|exit| format!(" with code {}", exit.code)).unwrap_or_default();
    let message = format!(
        "{} exited{code}, and the kubelet restarts it; make it exit 0, or use restartPolicy Never",
        sidecar.name
    );
    Failure::new(Reason::SidecarRestarts, message)
}

pub fn never_started(sidecar: &Container, waited: Duration) -> Failure {
    let message =
        format!("{} {} after {} (sidecars.start_timeout)", sidecar.name, not_started(sidecar), friendly(waited));
    Failure::new(Reason::SidecarNotStarted, message)
}

/// Such as `has not started (ImagePullBackOff)`.
pub fn not_started(sidecar: &Container) -> String {
    match &sidecar.state {
        State::Waiting { reason, .. } if !reason.is_empty() => format!("has not started ({reason})"),
        _ => "has not started".into(),
    }
}
