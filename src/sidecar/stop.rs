//! Carrying out a plan. Every request into the pod follows a fresh look at it.

use std::{sync::Arc, time::Duration};

use backon::{ConstantBuilder, Retryable};
use futures::future::join_all;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::{
    Exec, Sidecars,
    attempts::Attempts,
    plan::{Fate, Plan, Target},
    reason::*,
    runs::Reporter,
    stats, steps,
    ways::Way,
};
use crate::{
    api::{ContainerState, SidecarStep},
    cluster::{ApiError, Reply},
    error::{Error, Result},
    herd::Standing,
    model::{Container, Meta, Pod, State, time::friendly},
};

/// How long the watch may take to show what the API server has, and a verdict to follow.
const VERDICT_LAG: Duration = Duration::from_secs(15);

pub struct Shutdown {
    pub sidecars: Arc<Sidecars>,
    pub pod: Pod,
    pub exec: Exec,
    pub reporter: Reporter,
}

impl Shutdown {
    pub async fn carry_out(self, plan: Plan) -> Result<()> {
        steps::of_plan(&plan).for_each(|step| self.reporter.report(step));
        let targets: Vec<&Target> = plan.iter().filter_map(|(_, fate)| fate.target()).collect();
        // A sidecar that resists keeps its mesh proxy.
        for wave in targets.chunk_by(|one, other| one.stops_last == other.stops_last) {
            join_all(wave.iter().map(|target| self.stop_and_count(target)))
                .await
                .into_iter()
                .collect::<Result<()>>()?;
        }
        self.reporter.report(steps::done(&plan, false));
        Ok(())
    }

    async fn stop_and_count(&self, target: &Target) -> Result<()> {
        let name = &target.container.name;
        let outcome = self.stop(name).await.map(|fate| self.reporter.report(steps::of_fate(name, &fate)));
        stats::count_stop(self.sidecars.herd.name(), &target.kind, &outcome);
        outcome
    }

    /// Ends with any fate but `Stop`.
    async fn stop(&self, name: &str) -> Result<Fate> {
        let config = &self.sidecars.config;
        let start_deadline = Instant::now() + config.start_timeout.0;
        let mut attempts = match self.until_due(name, start_deadline).await? {
            Fate::Stop(target) => Attempts::new(config, self.within_rights(target)?),
            fate => return Ok(fate),
        };
        let mut is_ready = attempts.target.is_ready;
        loop {
            let way = attempts.next_way()?;
            self.say(SidecarStep::Requested, name, way.to_string());
            let reply = self.ask(name, way).await;
            // Its process runs, but its probes say that it is not up yet.
            let is_starting = !is_ready && Instant::now() < start_deadline;
            let (patience, problem) = attempts.note(reply, is_starting);

            let asked = &attempts.target.container;
            self.until_cached(name, patience, |now| is_another_run(asked, now)).await;
            match self.look(name).await? {
                Fate::Stop(now) if is_another_run(asked, &now.container) || !now.container.is_running() => {
                    return Err(came_back(&now.container));
                }
                Fate::Stop(now) => is_ready = now.is_ready,
                fate => return Ok(fate),
            }
            attempts.next_way()?;
            self.say(SidecarStep::Retrying, name, problem);
        }
    }

    fn within_rights(&self, mut target: Box<Target>) -> Result<Box<Target>> {
        target.ways.retain(|way| self.exec == Exec::Allowed || !matches!(way, Way::Exec { .. }));
        if target.ways.is_empty() {
            let message = format!("only an exec can stop {}, and you may not create pods/exec", target.container.name);
            return Err(Error::new(Code::PermissionDenied, "CALLER_FORBIDDEN", message));
        }
        Ok(target)
    }

    /// Waits until the sidecar runs and the task's verdict is out, so that the stop can't bear on it.
    async fn until_due(&self, name: &str, deadline: Instant) -> Result<Fate> {
        let (herd, config) = (&self.sidecars.herd, &self.sidecars.config);
        let has_verdict = || match herd.standing(&self.pod) {
            Standing::NotATask => herd.cache().pods.get(&self.meta().uid).is_some(),
            standing => standing == Standing::Finished,
        };
        let mut has_waited = false;
        loop {
            let may_act = has_verdict();
            let fate = self.look(name).await?;
            match fate.target().map(|target| &target.container) {
                Some(sidecar) if !sidecar.is_running() => {
                    let left = deadline.saturating_duration_since(Instant::now());
                    if left.is_zero() {
                        return Err(never_started(sidecar, config.start_timeout.0));
                    }
                    if !std::mem::replace(&mut has_waited, true) {
                        self.say(SidecarStep::Waiting, name, format!("it {}", idleness(sidecar)));
                    }
                    // The pause is for a cache that is behind, and still shows an earlier run.
                    sleep(config.retry_delay.0).await;
                    self.until_cached(name, left, |now| now.is_running() || now.state != sidecar.state).await;
                }
                Some(_) if !may_act => {
                    let shown = timeout(VERDICT_LAG, herd.wait_for(|| has_verdict().then_some(()))).await;
                    let message = "the pod's work has ended, but podherd's watch has not shown that yet";
                    shown.map_err(|_| Error::unavailable(CACHE_STALE, message))?;
                }
                _ => return Ok(fate),
            }
        }
    }

    /// Decides again, on the pod as the API server has it now.
    async fn look(&self, name: &str) -> Result<Fate> {
        let (config, Meta { namespace, name: pod_name, uid, .. }) = (&self.sidecars.config, self.meta());
        let wanted = [name.to_owned()];
        let retries = ConstantBuilder::new().with_delay(config.retry_delay.0);
        let looked = (|| self.sidecars.look(namespace, pod_name, uid, &wanted))
            .retry(retries.with_max_times(config.tries.get() as usize - 1))
            .when(|error| matches!(error.code, Code::Unavailable | Code::ResourceExhausted))
            .await;
        match looked {
            Ok((_, plan)) => {
                let fate = plan.into_iter().find(|(planned, _)| planned == name).map(|(_, fate)| fate);
                fate.ok_or_else(|| Error::precondition(NOT_A_SIDECAR, format!("{name} is no longer a sidecar")))
            }
            Err(error) if error.reason == POD_NOT_FOUND => self.exit_before_deletion(name).await.map(Fate::Ended),
            Err(error) => Err(error),
        }
    }

    /// Schedulers delete a pod as soon as it has ended. Its task keeps the last status.
    async fn exit_before_deletion(&self, name: &str) -> Result<i32> {
        let (herd, uid) = (&self.sidecars.herd, &self.meta().uid);
        self.until_cached(name, VERDICT_LAG, |_| false).await;
        let containers = herd.feed.get(uid).map(|task| task.task().containers).unwrap_or_default();
        let ended = containers.into_iter().find(|it| it.name == name && it.state() == ContainerState::Terminated);
        ended.and_then(|sidecar| sidecar.exit_code).ok_or_else(|| {
            Error::not_found(POD_NOT_FOUND, format!("the pod was deleted before {name} was seen to stop"))
        })
    }

    /// Waits until the cached sidecar passes `check`, the pod is over, or `patience` has run out.
    async fn until_cached(&self, name: &str, patience: Duration, check: impl Fn(&Container) -> bool) {
        let herd = &self.sidecars.herd;
        let is_over = || {
            let pod = herd.cache().pods.get(&self.meta().uid).cloned();
            pod.is_none_or(|pod| pod.phase.is_terminal() || pod.container(name).is_none_or(&check)).then_some(())
        };
        // Either way, the next look decides.
        let _ = timeout(patience, herd.wait_for(is_over)).await;
    }

    async fn ask(&self, name: &str, way: &Way) -> Result<Reply, ApiError> {
        let (api, patience) = (&self.sidecars.herd.api, self.sidecars.config.request_timeout.0);
        match way {
            Way::Post { address, .. } => {
                api.post_in_pod(self.meta(), address.port.get(), &address.path, patience).await
            }
            Way::Exec { command, .. } => api.exec_in_pod(self.meta(), name, command, patience).await,
        }
    }

    fn meta(&self) -> &Meta {
        &self.pod.meta
    }

    fn say(&self, kind: SidecarStep, name: &str, message: String) {
        self.reporter.report(steps::step(kind, name, message));
    }
}

/// Whether the run that was `asked` to quit has ended. A cache that is behind can show the time before it.
fn is_another_run(asked: &Container, now: &Container) -> bool {
    let has_ended = now.exit().is_some() || !now.is_running() && now.last_exit != asked.last_exit;
    now.restart_count > asked.restart_count || now.restart_count == asked.restart_count && has_ended
}

fn came_back(sidecar: &Container) -> Error {
    let exit = sidecar.exit().or(sidecar.last_exit.as_deref());
    let code = exit.map(|exit| format!(" with code {}", exit.code)).unwrap_or_default();
    let message = format!(
        "{} exited{code}, and the kubelet restarts it; make it exit 0, or use restartPolicy Never",
        sidecar.name
    );
    Error::precondition(SIDECAR_RESTARTS, message)
}

fn never_started(sidecar: &Container, waited: Duration) -> Error {
    let message = format!("{} {} after {} (sidecars.start_timeout)", sidecar.name, idleness(sidecar), friendly(waited));
    Error::new(Code::DeadlineExceeded, SIDECAR_NOT_STARTED, message)
}

fn idleness(sidecar: &Container) -> String {
    match &sidecar.state {
        State::Waiting { reason, .. } if !reason.is_empty() => format!("has not started ({reason})"),
        _ => "has not started".into(),
    }
}
