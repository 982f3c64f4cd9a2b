//! Carries a plan out on one pod, for any number of callers.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::Duration,
};

use backon::{ConstantBuilder, Retryable};
use futures::future::join_all;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};
use tonic::Code;

use super::{
    Exec, Selection, Sidecars,
    plan::{
        ShutdownFailure, ShutdownPlan, ShutdownReason, SidecarDecision, SidecarTarget,
        methods::Method,
        quitting::{QuitAttempts, came_back, has_run_ended, never_started, not_started},
        shutdown_steps::{self, ShutdownStep},
    },
    stats,
};
use crate::{
    api::{ContainerState, SidecarStep},
    cluster::Requester,
    error::{Error, Result},
    lifecycle::Lifecycle,
    model::{ApiError, Container, Feature, Pod, Reply, Uid, time::friendly},
    reconciler::{ProgressLog, ProgressReader},
    runner::{TaskStatus, View},
};

/// How long the watch may take to show what the API server has, and a verdict to follow.
const VERDICT_LAG: Duration = Duration::from_secs(15);

pub struct Shutdown {
    pub sidecars: Arc<Sidecars>,
    pub pod: Pod,
    pub exec: Exec,
    pub let_flush: bool,
    pub log: ShutdownLog,
}

impl Shutdown {
    pub async fn carry_out(self, plan: ShutdownPlan) -> Result<()> {
        for step in shutdown_steps::of_plan(&plan, self.view().now()) {
            self.log.push(step);
        }
        let targets: Vec<&SidecarTarget> = plan.iter().filter_map(|(_, decision)| decision.target()).collect();
        // All wait, since a sidecar that is flushing may need the others.
        if self.let_flush {
            join_all(targets.iter().map(|target| self.wait_for_flush(target))).await;
        }
        // Stops at the first wave that fails, so that a sidecar that still runs keeps its mesh proxy.
        for wave in targets.chunk_by(|one, other| one.stops_last == other.stops_last) {
            for outcome in join_all(wave.iter().map(|target| self.stop_and_report(target))).await {
                outcome?;
            }
        }
        self.log.push(shutdown_steps::done(&plan, self.view().now()));
        Ok(())
    }

    async fn wait_for_flush(&self, target: &SidecarTarget) {
        if target.flush_time.is_zero() {
            return;
        }
        let name = &target.container.name;
        let message = format!("it may hold the task's data, and has {} to end by itself", friendly(target.flush_time));
        self.report(SidecarStep::Waiting, name, message);
        self.until_cached(name, target.flush_time, |now| self.pod.final_exit(now).is_some()).await;
    }

    async fn stop_and_report(&self, target: &SidecarTarget) -> Result<()> {
        let name = &target.container.name;
        let outcome = self.stop(name).await;
        stats::count_stop(self.view().name(), &target.kind, outcome.as_ref().err());
        self.log.push(shutdown_steps::of_decision(name, &outcome?, self.view().now()));
        Ok(())
    }

    /// Asks one sidecar to quit until it has. Returns any decision but `Stop`.
    async fn stop(&self, name: &str) -> Result<SidecarDecision> {
        let config = &self.sidecars.config;
        let start_deadline = Instant::now() + config.start_timeout.0;
        let mut attempts = match self.until_stoppable(name, start_deadline).await? {
            SidecarDecision::Stop(target) => QuitAttempts::new(config, self.restrict_to_rights(target)?),
            other => return Ok(other),
        };
        let mut is_ready = attempts.target.is_ready;
        loop {
            let method = attempts.next_method()?;
            self.report(SidecarStep::Requested, name, method.to_string());
            let reply = self.ask(name, method).await;
            // A sidecar is starting while its process runs, but its probes say that it is not up yet.
            let is_starting = !is_ready && Instant::now() < start_deadline;
            let (wait, problem) = attempts.note(reply, is_starting);

            let asked = &attempts.target.container;
            self.until_cached(name, wait, |now| has_run_ended(asked, now)).await;
            match self.decide_again(name).await? {
                SidecarDecision::Stop(now) if has_run_ended(asked, &now.container) || !now.container.is_running() => {
                    return Err(came_back(&now.container).into());
                }
                SidecarDecision::Stop(now) => is_ready = now.is_ready,
                other => return Ok(other),
            }
            // Fails here if nothing is left to try, so that no retry is announced in vain.
            attempts.next_method()?;
            self.report(SidecarStep::Retrying, name, problem);
        }
    }

    /// Drops the methods that the caller has no right to, or that are switched off.
    fn restrict_to_rights(&self, mut target: Box<SidecarTarget>) -> Result<Box<SidecarTarget>> {
        let feature = self.sidecars.view.features().require(Feature::SidecarExec);
        if self.exec == Exec::Forbidden || feature.is_err() {
            target.methods.retain(|method| !matches!(method, Method::Exec { .. }));
        }
        if target.methods.is_empty() {
            if let Err(off) = feature {
                let message = format!("only an exec can stop {}, and {off}", target.container.name);
                return Err(ShutdownFailure::new(ShutdownReason::NoWayToStop, message).into());
            }
            let message = format!("only an exec can stop {}, and you may not create pods/exec", target.container.name);
            return Err(ShutdownFailure::new(ShutdownReason::CallerForbidden, message).into());
        }
        Ok(target)
    }

    /// Waits until the sidecar runs and its task allows the stop.
    async fn until_stoppable(&self, name: &str, deadline: Instant) -> Result<SidecarDecision> {
        let config = &self.sidecars.config;
        let mut has_reported_wait = false;
        loop {
            // Checks the task first, so that the read which allows the stop is the later of the two.
            let was_allowed = self.task_allows_stop();
            let decision = self.decide_again(name).await?;
            let Some(SidecarTarget { container: sidecar, .. }) = decision.target() else { return Ok(decision) };
            if !sidecar.is_running() {
                let left = deadline.saturating_duration_since(Instant::now());
                if left.is_zero() {
                    return Err(never_started(sidecar, config.start_timeout.0).into());
                }
                if !has_reported_wait {
                    has_reported_wait = true;
                    self.report(SidecarStep::Waiting, name, format!("it {}", not_started(sidecar)));
                }
                // Pauses first, since a cache that still shows an earlier run would make this loop spin.
                sleep(config.retry_delay.0).await;
                self.until_cached(name, left, |now| now.is_running() || now.state != sidecar.state).await;
            } else if was_allowed {
                return Ok(decision);
            } else {
                self.until_task_allows_stop().await?;
            }
        }
    }

    /// Whether the task's verdict is out, so that the stop can't bear on it, or can only come after the stop.
    /// A pod that is no task need only be in the cache.
    fn task_allows_stop(&self) -> bool {
        let cached = self.view().cache().pods.get(&self.pod.meta.uid).cloned();
        match self.view().task_status(&self.pod) {
            TaskStatus::NotATask => cached.is_some(),
            TaskStatus::Unfinished => cached.is_some_and(|pod| self.sidecars.awaits_native_helper(&pod)),
            TaskStatus::Finished => true,
        }
    }

    async fn until_task_allows_stop(&self) -> Result<()> {
        let allowed = self.view().wait_for(|| self.task_allows_stop().then_some(()));
        let message = "the pod's work has ended, but podherd's watch has not shown that yet";
        timeout(VERDICT_LAG, allowed)
            .await
            .map_err(|_| ShutdownFailure::new(ShutdownReason::CacheStale, message).into())
    }

    /// Decides on one sidecar again, from the pod as the API server has it now.
    async fn decide_again(&self, name: &str) -> Result<SidecarDecision> {
        let config = &self.sidecars.config;
        let selection = Selection { containers: vec![name.into()], ..Selection::all_of(&self.pod) };
        let is_transient = |error: &Error| matches!(error.code, Code::Unavailable | Code::ResourceExhausted);
        let retries =
            ConstantBuilder::new().with_delay(config.retry_delay.0).with_max_times(config.tries.get() as usize - 1);
        match (|| self.sidecars.plan(&selection)).retry(retries).when(is_transient).await {
            Ok((_, plan)) => {
                let decision = plan.into_iter().find_map(|(planned, decision)| (planned == name).then_some(decision));
                let message = format!("{name} is no longer a sidecar");
                Ok(decision.ok_or(ShutdownFailure::new(ShutdownReason::NotASidecar, message))?)
            }
            Err(error) if ShutdownReason::PodNotFound.is_of(&error) => {
                self.exit_before_deletion(name).await.map(SidecarDecision::Ended)
            }
            Err(error) => Err(error),
        }
    }

    /// Reads the sidecar's exit code from the task, since schedulers delete a pod as soon as it has ended.
    async fn exit_before_deletion(&self, name: &str) -> Result<i32> {
        self.until_cached(name, VERDICT_LAG, |_| false).await;
        let containers = self.view().task(&self.pod.meta.uid).map(|task| task.task().containers).unwrap_or_default();
        let ended = containers.into_iter().find(|it| it.name == name && it.state() == ContainerState::Terminated);
        let message = format!("the pod was deleted before {name} was seen to stop");
        Ok(ended.and_then(|it| it.exit_code).ok_or(ShutdownFailure::new(ShutdownReason::PodNotFound, message))?)
    }

    /// Waits until the cached sidecar passes `check`, the pod is over, or `limit` has passed.
    async fn until_cached(&self, name: &str, limit: Duration, check: impl Fn(&Container) -> bool) {
        let is_over = || {
            let pod = self.view().cache().pods.get(&self.pod.meta.uid).cloned();
            pod.is_none_or(|pod| pod.phase.is_terminal() || pod.container(name).is_none_or(&check)).then_some(())
        };
        // Running out of time is no error, since the caller reads the pod afresh either way.
        let _ = timeout(limit, self.view().wait_for(is_over)).await;
    }

    async fn ask(&self, name: &str, method: &Method) -> Result<Reply, ApiError> {
        let api = &self.sidecars.api;
        let limit = self.sidecars.config.request_timeout.0;
        match method {
            Method::Post { address, .. } => {
                api.post_in_pod(&self.pod.meta, address.port.get(), &address.path, limit).await
            }
            Method::Exec { command, .. } => api.exec_in_pod(&self.pod.meta, name, command, limit).await,
        }
    }

    fn view(&self) -> &View {
        &self.sidecars.view
    }

    fn report(&self, kind: SidecarStep, name: &str, message: String) {
        self.log.push(shutdown_steps::step(kind, name, message, self.view().now()));
    }
}

pub type ShutdownLog = ProgressLog<ShutdownStep>;

/// What a call asks of a pod. Calls that ask the same share a run.
#[derive(PartialEq)]
pub struct RunKey {
    /// Empty means all sidecars.
    pub containers: BTreeSet<String>,
    pub exec: Exec,
    pub let_flush: bool,
}

struct Run {
    key: RunKey,
    log: ShutdownLog,
}

/// The shutdowns under way, which any number of calls follow. Of each pod's, only the oldest is acting.
#[derive(Clone, Default)]
pub struct Runs(Arc<Mutex<HashMap<Uid, Vec<Run>>>>);

impl Runs {
    /// Follows the pod's run for `key` from its first step. If there is none, `work` becomes that run.
    pub fn join<F: Future<Output = Result<()>> + Send + 'static>(
        &self,
        lifecycle: &Lifecycle,
        uid: Uid,
        key: RunKey,
        work: impl FnOnce(ShutdownLog) -> F,
    ) -> ProgressReader<ShutdownStep> {
        let mut all = self.0.lock();
        let runs = all.entry(uid.clone()).or_default();
        if let Some(run) = runs.iter().find(|run| run.key == key) {
            return run.log.read_from_start();
        }
        let previous = runs.last().map(|run| run.log.clone());
        let log = ShutdownLog::default();
        let reader = log.read_from_start();
        runs.push(Run { key, log: log.clone() });

        let this = self.clone();
        let work = Requester::inherit(work(log.clone()));
        lifecycle.spawn(async move {
            if let Some(previous) = previous {
                previous.ended().await;
            }
            let outcome = work.await;
            this.remove_first(&uid);
            log.end(outcome);
        });
        reader
    }

    fn remove_first(&self, uid: &Uid) {
        let mut all = self.0.lock();
        let Some(runs) = all.get_mut(uid) else { return };
        runs.remove(0);
        if runs.is_empty() {
            all.remove(uid);
        }
    }
}
