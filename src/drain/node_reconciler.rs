//! A drain as the reconciler and the supervisor see it.

use std::{
    ops::{ControlFlow, RangeInclusive},
    sync::Arc,
    time::Duration,
};

use super::{
    Drains, Result, Step, WaitReason,
    driver::DrainDriver,
    finish_all,
    narrator::DrainNarrator,
    node_reader::NodeReader,
    node_requests::Edit,
    plan::{
        Attempts, DrainEnding, DrainKey, DrainPlan, DrainRecord, NodeView, Pause, RecordState, Removal, Wait,
        callers_deadline, needs_leader, plan,
    },
};
use crate::{
    cluster::Severity,
    model::{Node, Pod, Uid},
    reconciler::{Alarm, Inventory, ProgressLog, ReconcilePass, Reconciler, Supervised, Supervisor},
};

/// One drain on one replica.
pub struct NodeReconciler {
    drains: Arc<Drains>,
    key: DrainKey,
    reader: NodeReader,
    narrator: DrainNarrator,
    /// Present while this replica holds the Lease.
    driver: Option<DrainDriver>,
    /// The record's, which is kept since the last read, of an ended drain, gives no record.
    last_forced_pod: Option<Uid>,
}

impl Reconciler for NodeReconciler {
    type Feature = Drains;
    type Key = DrainKey;
    type Step = Step;
    type Input = (NodeView, Option<Pause>);
    type Plan<'a> = DrainPlan<'a>;
    type Ending = DrainEnding;

    const SPACING: RangeInclusive<Duration> = Duration::ZERO..=Duration::from_millis(100);

    /// Each drain has its own, so that a new drain never waits for the last one's to expire.
    fn lease_name(key: &DrainKey) -> String {
        format!("podherd-drain-{}-{}", key.node_uid, key.id)
    }

    fn new(drains: Arc<Drains>, key: DrainKey, log: ProgressLog<Step>) -> Self {
        Self {
            reader: NodeReader::new(drains.clone(), key.clone()),
            narrator: DrainNarrator::new(key.node.clone(), log),
            drains,
            key,
            driver: None,
            last_forced_pod: None,
        }
    }

    async fn read(&mut self, _: &mut ReconcilePass) -> ControlFlow<DrainEnding, Self::Input> {
        if let Some(driver) = &mut self.driver {
            driver.note_answers(&mut self.narrator);
        }
        let read = self.reader.read();
        if let Ok((view, _)) = &read {
            self.last_forced_pod.clone_from(&view.record.last_forced_pod);
        }
        let deleted = self.reader.take_deleted_pods();
        if self.driver.is_none() {
            self.note_leaders_removals(&deleted);
        }
        read.map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }

    fn plan<'a>(&mut self, (view, pause): &'a Self::Input, pass: &mut ReconcilePass) -> DrainPlan<'a> {
        let plan = match &mut self.driver {
            Some(driver) => driver.plan(view),
            None => {
                let mut plan = plan(view, &Attempts::default(), &self.drains.config);
                plan.apply_notes(&view.record);
                plan
            }
        };
        pass.alarm.add(plan.plan_again);
        pass.alarm.add(view.record.deadline());
        pass.alarm.add(callers_deadline(&view.record));
        if needs_leader(view, &plan, pause.as_ref()) {
            pass.election.lease().set_owners([&*view.node]);
            pass.election.contend();
        }
        plan
    }

    fn report<'a>(&mut self, (view, pause): &'a Self::Input, plan: DrainPlan<'a>, pass: &mut ReconcilePass) {
        let node_wait = pause.as_ref().map(Pause::wait).or_else(|| view.record.node_note().cloned());
        let is_due = node_wait.is_none() && plan.has_work_for_leader();
        let lease_wait = pass.wait_for_leader(is_due, view.now).map(|why| Wait::new(WaitReason::Lease, why));
        self.narrator.reported.note_plan(view, &plan, node_wait.or(lease_wait), &Attempts::default());
        self.narrator.publish(view);
    }

    async fn act<'a>(&mut self, (view, pause): &'a Self::Input, plan: DrainPlan<'a>, pass: &mut ReconcilePass) {
        if let Some(driver) = &mut self.driver {
            driver.act(view, &plan, pause.clone(), &mut self.narrator, &mut pass.alarm).await;
        }
    }

    async fn changed(&mut self) {
        let Some(driver) = &mut self.driver else { return self.reader.changed().await };
        tokio::select! {
            () = driver.next_answer(&mut self.narrator) => {}
            () = self.reader.changed() => {}
        }
    }

    async fn take_over(&mut self) {
        tracing::info!(cluster = self.drains.cluster(), node = &*self.key.node, "driving a drain");
        self.driver = Some(DrainDriver::take_over(self.drains.clone(), &self.key.node).await);
    }

    async fn hand_over(&mut self) {
        if let Some(mut driver) = self.driver.take() {
            driver.finish_requests(&mut self.narrator).await;
        }
    }

    fn stand_down(&mut self) {
        self.driver = None;
    }

    async fn finish(mut self, ending: DrainEnding) -> Result<()> {
        self.narrator.finish(ending, self.drains.view.now())
    }
}

impl NodeReconciler {
    /// Notes which of the `deleted` pods another replica has evicted or forced.
    fn note_leaders_removals(&mut self, deleted: &[Arc<Pod>]) {
        let now = self.drains.view.now();
        for pod in deleted {
            if pod.disruption.as_ref().is_some_and(|it| it.reason == "EvictionByEvictionAPI") {
                self.narrator.reported.note_removal(pod, Removal::Evicted, now);
            } else if self.last_forced_pod.as_ref() == Some(&pod.meta.uid) {
                self.narrator.reported.note_removal(pod, Removal::Forced, now);
            }
        }
    }
}

impl Supervised for NodeReconciler {
    const NOUN: &str = "drain";

    fn supervisor(drains: &Drains) -> &Supervisor<Self> {
        &drains.drain_supervisor
    }

    fn concerns(drains: &Drains, node: &Node) -> bool {
        DrainRecord::is_on(node) || drains.queue.borrow().has(&node.meta.name)
    }

    /// Also fills the whole queue, so that no drain that starts next asks for its place in a part of it.
    fn inventory(drains: &Drains) -> Inventory<DrainKey> {
        let queued = Vec::from_iter(drains.queue.borrow().nodes().cloned());
        for name in &queued {
            drains.update_queue(name);
        }
        let mut inventory = Inventory::default();
        for node in drains.nodes_with_records() {
            match DrainRecord::read(&node, drains.view.now()) {
                Ok(Some(record)) if node.unschedulable && record.state == RecordState::Draining => {
                    drains.update_queue(&node.meta.name);
                    inventory.ongoing.push(DrainKey::of(&node, &record));
                }
                Ok(record) => inventory.ended.extend(record.map(|record| DrainKey::of(&node, &record))),
                Err(error) => inventory.unreadable.extend([(node.meta.name.clone(), error.to_string())]),
            }
        }
        inventory
    }

    async fn clean_up(drains: &Drains, _: &mut Alarm) -> Result<()> {
        let mut clearings = Vec::new();
        for node in drains.nodes_with_records().iter().filter(|node| !node.unschedulable) {
            if let Ok(Some(record)) = DrainRecord::read(node, drains.view.now()) {
                clearings.push(clear_after_uncordon(drains, DrainKey::of(node, &record)));
            }
        }
        finish_all(clearings).await
    }
}

/// Takes the drain off an uncordoned node. Left there, it would come back with the node's next cordon.
async fn clear_after_uncordon(drains: &Drains, key: DrainKey) -> Result<()> {
    let edit = |node: &Node| {
        let record = DrainRecord::read(node, drains.view.now()).ok().flatten().filter(|record| record.id == key.id);
        let was_draining = record.as_ref().is_some_and(|record| record.state == RecordState::Draining);
        Ok(Edit { patch: record.map(|record| DrainRecord::erasure(node, Some(&record))), outcome: was_draining })
    };
    let cleared = async { drains.edit_node(drains.read_node(&key.node).await?, edit).await };
    match cleared.await {
        Ok((node, true)) => drains.announce(&node, Severity::Normal, "DrainCancelled", "the node was uncordoned"),
        Err(error) if !error.is_not_found() => return Err(error),
        _ => {}
    }
    Ok(())
}
