//! One roll on one replica: read the cache, plan, report, and with the Lease act, until the roll ends.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, sleep, sleep_until, timeout, timeout_at};

use super::{
    lease_name,
    progress::Progress,
    supervisor, unresumed,
    watch::{self, Watch},
    writes,
};
use crate::{
    drain::{
        DrainError, Drains, Result, RollStep, WaitReason,
        logs::Log,
        plan::{
            roll::{
                Action, Hold, PoolView,
                membership::{Ending, Outcome},
                plan,
            },
            status::LEADER_PATIENCE,
        },
        require_current,
    },
    model::Text,
    runner::CACHE_LAG,
};

/// The longest time between two plans, which stands in for an alarm for each thing that runs out.
const TICK: Duration = Duration::from_secs(1);
/// Plans are spaced by this, or by a multiple of the time that one took, which folds a burst of changes into a few.
const MIN_SPACING: Duration = Duration::from_millis(20);
const SPACING_FACTOR: u32 = 10;
const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(200);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(2);
const LEASE_RETRY: Duration = Duration::from_secs(5);

pub struct Reconciler {
    drains: Arc<Drains>,
    id: Text,
    watch: Watch,
    progress: Progress,
    /// Why this replica's last write, or its last attempt on the Lease, failed.
    problem: Option<Hold>,
    next_write: Instant,
    /// Since when the next step has been up to another replica.
    leader_due_since: Option<Instant>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Follower,
    Leader,
}

impl Reconciler {
    pub fn new(drains: Arc<Drains>, id: Text, log: Log<RollStep>) -> Self {
        Self {
            watch: Watch::new(drains.clone(), id.clone()),
            progress: Progress::new(drains.clone(), id.clone(), log),
            drains,
            id,
            problem: None,
            next_write: Instant::now(),
            leader_due_since: None,
        }
    }

    /// Returns how the roll has ended, or `None` if podherd shuts down first.
    pub async fn run(mut self) -> Option<Result<()>> {
        let drains = self.drains.clone();
        let lease = lease_name(&self.id);
        let mut delay = Duration::ZERO;
        let ending = loop {
            let acquire = async {
                if drains.leader.is_read_only() {
                    return std::future::pending().await;
                }
                sleep(delay).await;
                drains.leader.leases().acquire(&lease).await
            };
            let acquired = tokio::select! {
                biased;
                ending = self.reconcile(Role::Follower) => break ending?,
                acquired = acquire => acquired,
            };
            let cluster = drains.view.name();
            match acquired {
                Ok(guard) => {
                    tracing::info!(cluster, roll = &*self.id, lease, "driving a roll");
                    self.problem = None;
                    if let Some(ending) = guard.run(self.reconcile(Role::Leader)).await {
                        break ending?;
                    }
                    tracing::warn!(cluster, roll = &*self.id, lease, "lost the lease");
                }
                Err(error) => {
                    let message = format!("this podherd cannot take the lease {lease}: {error}");
                    self.problem = Some(Hold::on_roll(WaitReason::Lease, message));
                    delay = LEASE_RETRY;
                }
            }
        };
        drains.lifecycle.unless_stopping(self.finish(ending)).await
    }

    /// Plans again and again, until the roll has an ending. `None` if podherd shuts down first.
    async fn reconcile(&mut self, role: Role) -> Option<Ending> {
        let lifecycle = self.drains.lifecycle.clone();
        let passes = async {
            loop {
                if let Some(ending) = self.pass(role).await {
                    return ending;
                }
            }
        };
        lifecycle.unless_stopping(passes).await
    }

    async fn pass(&mut self, role: Role) -> Option<Ending> {
        self.drains.view.until_readable().await;
        let began = Instant::now();
        // Also asked before the read, which may be from before the list that makes a watch current.
        let watches = require_current(&self.drains.view.health().borrow());
        let (view, ending) = self.watch.read();
        let watches = watches.and(require_current(&self.drains.view.health().borrow()));
        if ending.is_some() {
            return ending;
        }
        let action = self.report(&view, watches, role);
        let spacing = (began.elapsed() * SPACING_FACTOR).max(MIN_SPACING);

        if let Some(action) = action.filter(|_| role == Role::Leader && self.next_write <= Instant::now()) {
            let result = self.act(&view, action).await;
            self.note_result(result);
        } else if !self.watch.read_heartbeats().await {
            let now = Instant::now();
            let alarm = if now < self.next_write { self.next_write.min(now + TICK) } else { now + TICK };
            tokio::select! {
                () = self.watch.changed() => {}
                () = self.progress.next_steps_of_drains() => {}
                () = sleep_until(alarm) => {}
            }
        }
        sleep_until(began + spacing).await;
        None
    }

    /// Plans, tells callers, and returns what the leader is to do.
    fn report<'a>(&mut self, view: &'a PoolView, watches: Result<()>, role: Role) -> Option<Action<'a>> {
        if !supervisor::has_begun(&view.members) {
            return None;
        }
        if let Err(stale) = watches {
            let hold = Hold::on_roll(WaitReason::CacheStale, format!("nothing is done for now: {stale}"));
            self.progress.publish(view, &[hold], &self.watch);
            return None;
        }
        let mut plan = plan(view, &|node| watch::cost_of(&self.drains, node));
        if let Some(Action::BeginTurns(members)) = &plan.action
            && let holds = watch::holds_before_turns(&self.drains, members)
            && !holds.is_empty()
        {
            plan.holds.extend(holds);
            plan.action = None;
        }
        if plan.action.is_none() {
            self.leader_due_since = None;
        } else if let Some(problem) = &self.problem {
            plan.holds.push(problem.clone());
        } else if role == Role::Follower
            && self.leader_due_since.get_or_insert_with(Instant::now).elapsed() >= LEADER_PATIENCE
        {
            let lease = lease_name(&self.id);
            let message =
                format!("the next step is up to the podherd with the lease {lease}; if it died, another takes over");
            plan.holds.push(Hold::on_roll(WaitReason::Lease, message));
        }
        self.progress.publish(view, &plan.holds, &self.watch);
        plan.action
    }

    async fn act(&mut self, view: &PoolView, action: Action<'_>) -> Result<()> {
        let drains = &self.drains;
        // Before it cordons or gives up, since a cancellation or a node's failure may not have reached the cache.
        if !matches!(action, Action::Advance(_)) && !writes::is_current(drains, &self.id, view).await? {
            self.next_write = Instant::now() + RETRY_AFTER_CONFLICT;
            return Ok(());
        }
        match action {
            Action::Advance(advances) => writes::advance(drains, advances).await?,
            Action::NoteUnresumed => unresumed::note(drains, &view.members, &[], &view.unnoted).await?,
            Action::BeginTurns(members) => {
                if members.iter().any(|member| member.membership.settings.require_resume) {
                    unresumed::note(drains, &view.members, &members, &view.unnoted).await?;
                }
                for member in members {
                    let (key, reader) = writes::begin_turn(drains, member).await?;
                    self.progress.follow(key, reader);
                }
            }
            Action::End(ending) => {
                let ended = writes::end(drains, &self.id, &ending).await?;
                let event = match ending.outcome {
                    Outcome::Done => "RollDone",
                    Outcome::TimedOut => "RollTimedOut",
                    Outcome::Cancelled => "RollCancelled",
                };
                writes::announce(drains, &self.id, event, &ending.node);
                if let Some(member) = ended.first() {
                    drains.until_cached(&member.node).await?;
                }
            }
        }
        Ok(())
    }

    fn note_result(&mut self, result: Result<()>) {
        self.problem = None;
        match result {
            Ok(()) => {}
            // The node has changed or gone, which the cache is about to show.
            Err(DrainError::Api(error)) if error.is_gone_or_changed() => {
                self.next_write = Instant::now() + RETRY_AFTER_CONFLICT;
            }
            Err(error) => {
                let message = format!("a request failed, and is retried: {error}");
                self.problem = Some(Hold::on_roll(WaitReason::ApiServer, message));
                self.next_write = Instant::now() + RETRY_AFTER_FAILURE;
            }
        }
    }

    /// Gives the taints a moment to come off and the drains to say their last, so that a caller finds both done.
    async fn finish(&mut self, ending: Ending) -> Result<()> {
        let deadline = Instant::now() + CACHE_LAG;
        let view = loop {
            let (view, _) = self.watch.read();
            let is_everywhere = view.members.iter().all(|member| member.membership.ending.is_some());
            if is_everywhere || timeout_at(deadline, self.watch.changed()).await.is_err() {
                break view;
            }
            sleep(MIN_SPACING).await;
        };
        let last_steps = async {
            while self.progress.follows_any_drain() {
                self.progress.next_steps_of_drains().await;
            }
        };
        let _ = timeout(TICK, last_steps).await;
        self.progress.finish(&view, ending, &self.watch)
    }
}
