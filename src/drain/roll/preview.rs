//! A roll's dry run: the order of its nodes, and the first plan for each.

use std::sync::Arc;

use futures::{StreamExt, stream::BoxStream};

use super::{Pool, count_of_nodes, start::Target, watch};
use crate::{
    drain::{
        Drains, NodeState, Result, RollStep, SettingChanges, Settings, Step, StepKind,
        plan::{
            preview,
            record::Record,
            roll::{self, Member, order},
            steps::Report,
        },
        view,
    },
    model::time,
};

impl Drains {
    /// Changes nothing. The plans are made as the caller reads them, each as if that node went first.
    pub async fn preview_roll(
        self: &Arc<Self>,
        pool: &Pool,
        changes: &SettingChanges,
    ) -> Result<BoxStream<'static, RollStep>> {
        let (members, is_new) = match self.resolve(pool, changes).await? {
            Target::New(members) => (members, true),
            Target::Existing(members) => (members, false),
        };
        let Some(first) = members.first() else { return Ok(futures::stream::empty().boxed()) };
        let (id, total) = (&first.membership.id, first.membership.size);
        let settings = first.membership.settings.updated(changes, total);
        let message = if is_new {
            format!("{} would be drained in this order, with {}", count_of_nodes(total), settings.describe())
        } else {
            format!("the roll {id} would go on with its waiting nodes in this order, with {}", settings.describe())
        };

        let now = self.view.now();
        let drained = total.saturating_sub(members.iter().filter(|it| it.state(now) < NodeState::Drained).count());
        let mut waiting = Vec::from_iter(members.iter().filter(|member| member.state(now) == NodeState::Waiting));
        order::sort(&mut waiting, &|node| watch::cost_of(self, node));
        let waiting = Vec::from_iter(waiting.into_iter().cloned());
        let drains = self.clone();
        let steps = async_stream::stream! {
            let step = Report::new(StepKind::WouldRoll, message).into_step(None, 0, now);
            yield RollStep { node: Default::default(), step, is_of_drain: false, drained, total };
            for (index, member) in waiting.iter().enumerate() {
                for step in preview_node(&drains, member, index + 1, &settings) {
                    yield RollStep { node: member.node.meta.name.clone(), step, is_of_drain: true, drained, total };
                }
                tokio::task::yield_now().await;
            }
        };
        Ok(steps.boxed())
    }
}

fn preview_node(drains: &Drains, member: &Member, place: usize, settings: &Settings) -> Vec<Step> {
    let (node, now) = (&member.node, drains.view.now());
    let existing = Record::in_force(node, now).filter(|record| record.is_open(now));
    let mut new = Record::begin(node, None, None, now);
    new.options = settings.options.clone();
    let record = existing.clone().unwrap_or(new);
    let pods = drains.view.cache().pods_on(&node.meta.name).cloned().collect();
    let mut steps = preview::steps(&view::gather(drains, node.clone(), record, pods, now), &drains.config);

    let cost = watch::cost_of(drains, node);
    let mut message = format!("it would be number {place}");
    if !settings.by_label.is_empty() {
        message += &format!(", with {}={}", settings.by_label, member.membership.group.value);
    }
    message += &format!("; pods to leave: {}", cost.pods);
    if cost.tasks > 0 {
        let work = time::friendly(std::time::Duration::from_secs(cost.work.as_secs()));
        message += &format!("; unfinished tasks: {}, which have run for {work} in all", cost.tasks);
    }
    if let Some(problem) = roll::why_down(node) {
        message += &format!("; {problem} already, and so counts against max_unavailable");
    }
    if let Some(existing) = existing {
        message += &format!("; it has a drain already, which goes on with {}", existing.options.describe());
    }
    if let Some(opening) = steps.first_mut() {
        opening.message = message;
    }
    steps
}
