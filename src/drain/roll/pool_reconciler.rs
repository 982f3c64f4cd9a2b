//! A roll as the reconciler and the supervisor see it.

use std::{
    ops::{ControlFlow, RangeInclusive},
    sync::Arc,
    time::Duration,
};

use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tonic::Code;

use super::{
    pool_reader::{PoolReader, by_roll, cached_rolls, nodes_with_traces},
    roll_narrator::RollNarrator,
    turns,
};
use crate::{
    drain::{
        Drains, Result, RollOutcome, RollStep, WaitReason, finish_all,
        plan::{
            PoolView, RollAction, RollEnding, RollPlan, RollWait, ending_of, has_begun, roll as roll_plan,
            roll::{membership, memory, turn_order},
        },
    },
    model::{Node, Text, time},
    reconciler::{Alarm, Inventory, ProgressLog, ReconcilePass, Reconciler, Supervised, Supervisor},
    runner::CACHE_LAG,
};

const RETRY_AFTER_CONFLICT: Duration = Duration::from_millis(200);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(2);
/// How long an ended roll waits for the last steps of its drains.
const LAST_STEPS: Duration = Duration::from_secs(1);

/// One roll on one replica.
pub struct PoolReconciler {
    drains: Arc<Drains>,
    id: Text,
    reader: PoolReader,
    narrator: RollNarrator,
    /// Why this replica's last write failed.
    problem: Option<RollWait>,
    next_write: Timestamp,
}

impl Reconciler for PoolReconciler {
    type Feature = Drains;
    /// The roll's id.
    type Key = Text;
    type Step = RollStep;
    type Input = PoolView;
    type Plan<'a> = RollPlan<'a>;
    type Ending = RollEnding;

    const SPACING: RangeInclusive<Duration> = Duration::from_millis(20)..=Duration::from_millis(500);

    fn lease_name(id: &Text) -> String {
        format!("podherd-roll-{id}")
    }

    fn new(drains: Arc<Drains>, id: Text, log: ProgressLog<RollStep>) -> Self {
        Self {
            reader: PoolReader::new(drains.clone(), id.clone()),
            narrator: RollNarrator::new(drains.clone(), id.clone(), log),
            drains,
            id,
            problem: None,
            next_write: Timestamp::MIN,
        }
    }

    async fn read(&mut self, pass: &mut ReconcilePass) -> ControlFlow<RollEnding, PoolView> {
        let mut view = self.reader.read();
        if self.reader.read_heartbeats(&view, &mut pass.alarm).await {
            view = self.reader.read();
        }
        match self.reader.memory.ending(&view, &mut pass.alarm) {
            Some(ending) => ControlFlow::Break(ending),
            None => ControlFlow::Continue(view),
        }
    }

    fn plan<'a>(&mut self, view: &'a PoolView, pass: &mut ReconcilePass) -> RollPlan<'a> {
        let plan = roll_plan::plan(view, &*self.drains);
        for hold in &plan.holds {
            pass.alarm.add(hold.wait.until);
        }
        self.reader.watch_pods_of(&plan.holds);
        if has_begun(&view.members) {
            pass.election.lease().set_owners(turn_order::last_to_leave(&view.members));
            pass.election.contend();
        }
        plan
    }

    fn report<'a>(&mut self, view: &'a PoolView, mut plan: RollPlan<'a>, pass: &mut ReconcilePass) {
        let why = pass.wait_for_leader(plan.action.is_some(), view.now);
        plan.holds.extend(why.map(|why| RollWait::on_roll(WaitReason::Lease, why)));
        self.publish(view, &plan.holds);
    }

    async fn act<'a>(&mut self, view: &'a PoolView, mut plan: RollPlan<'a>, pass: &mut ReconcilePass) {
        if plan.action.is_some() {
            plan.holds.extend(self.problem.clone());
        }
        self.publish(view, &plan.holds);
        let Some(action) = plan.action else { return };
        if self.next_write <= view.now {
            let result = self.carry_out(view, action).await;
            self.note_result(result);
        }
        pass.alarm.add(self.next_write);
    }

    async fn changed(&mut self) {
        tokio::select! {
            () = self.reader.changed() => {}
            () = self.narrator.next_steps_of_drains() => {}
        }
    }

    async fn take_over(&mut self) {
        tracing::info!(cluster = self.drains.cluster(), roll = &*self.id, "driving a roll");
        self.problem = None;
    }

    /// Gives the taints a moment to come off and the drains to say their last, so that a caller finds both done.
    async fn finish(mut self, ending: RollEnding) -> Result<()> {
        let deadline = Instant::now() + CACHE_LAG;
        let view = loop {
            let view = self.reader.read();
            let is_everywhere = view.members.iter().all(|member| member.membership.ending.is_some());
            if is_everywhere || deadline <= Instant::now() {
                break view;
            }
            let _ = timeout_at(deadline, self.reader.changed()).await;
            sleep(*Self::SPACING.start()).await;
        };
        let last_steps = async {
            while self.narrator.follows_any_drain() {
                self.narrator.next_steps_of_drains().await;
            }
        };
        let _ = timeout(LAST_STEPS, last_steps).await;
        self.narrator.finish(&view, ending)
    }
}

impl PoolReconciler {
    fn publish(&mut self, view: &PoolView, holds: &[RollWait]) {
        if has_begun(&view.members) {
            self.narrator.publish(view, holds);
        }
    }

    async fn carry_out(&mut self, view: &PoolView, action: RollAction<'_>) -> Result<()> {
        let drains = &self.drains;
        // A cancellation or a node's failure may not have reached the cache, so the API server is asked first.
        if !matches!(action, RollAction::Advance(_)) && !turns::is_current(drains, &self.id, view).await? {
            self.delay_write(RETRY_AFTER_CONFLICT);
            return Ok(());
        }
        match action {
            RollAction::Advance(advances) => turns::advance(drains, advances).await?,
            RollAction::NoteUnresumed => turns::note_unresumed(drains, &view.members, &[], &view.unnoted).await?,
            RollAction::BeginTurns(members) => {
                if members.iter().any(|member| member.membership.settings.require_resume) {
                    turns::note_unresumed(drains, &view.members, &members, &view.unnoted).await?;
                }
                for member in members {
                    let (key, reader) = turns::begin_turn(drains, member).await?;
                    self.narrator.follow(key, reader);
                }
            }
            RollAction::End(ending) => {
                let ended = turns::end(drains, &self.id, &ending).await?;
                let event = match ending.outcome {
                    RollOutcome::Done => "RollDone",
                    RollOutcome::TimedOut => "RollTimedOut",
                    RollOutcome::Cancelled => "RollCancelled",
                };
                turns::announce(drains, &self.id, event, &ending.node);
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
            Err(error) if matches!(error.code, Code::NotFound | Code::Aborted) => {
                self.delay_write(RETRY_AFTER_CONFLICT)
            }
            Err(error) => {
                let message = format!("a request failed, and is retried: {error}");
                self.problem = Some(RollWait::on_roll(WaitReason::ApiServer, message));
                self.delay_write(RETRY_AFTER_FAILURE);
            }
        }
    }

    fn delay_write(&mut self, delay: Duration) {
        self.next_write = time::after(self.drains.view.now(), delay);
    }
}

impl Supervised for PoolReconciler {
    const NOUN: &str = "roll";

    fn supervisor(drains: &Drains) -> &Supervisor<Self> {
        &drains.roll_supervisor
    }

    fn concerns(_: &Drains, node: &Node) -> bool {
        membership::has_traces(node)
    }

    fn inventory(drains: &Drains) -> Inventory<Text> {
        let mut inventory = Inventory::default();
        for (id, members) in cached_rolls(drains) {
            if ending_of(&members).is_some() {
                inventory.ended.insert(id);
            } else if has_begun(&members) {
                inventory.ongoing.push(id);
            }
        }
        inventory
    }

    async fn clean_up(drains: &Drains, alarm: &mut Alarm) -> Result<()> {
        let now = drains.view.now();
        let nodes = nodes_with_traces(drains);
        let leftovers = memory::leftovers(&nodes, drains.config.roll_retention.0, now, alarm);
        let erasures = Vec::from_iter(leftovers.into_iter().map(|node| turns::erase(drains, node)));
        let mut result = finish_all(erasures).await;
        for (id, members) in by_roll(nodes.iter()) {
            if let Some(ending) = memory::ending_to_spread(&members, now, alarm) {
                result = result.and(turns::end(drains, &id, &ending).await.map(drop));
            }
        }
        result
    }
}
