//! Beginning a roll, joining the one that a request names, and the dry run of either.

use std::{collections::BTreeSet, sync::Arc};

use futures::{
    StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use tokio::sync::oneshot;

use super::{
    pool_reader::{Rolls, cached_rolls, read_rolls},
    turns,
};
use crate::{
    cluster::Freshness,
    drain::{
        DrainError, Drains, Following, Forcing, NodeState, PARALLEL_REQUESTS, Result, RollOutcome, RollStep,
        SettingChanges, Settings, Step, StepKind, node_reader,
        node_requests::Edit,
        plan::{
            CLAIM_TIMEOUT, DrainRecord, Member, MemberStage, Membership, PoolLookups, Report, RollEnding, drain_steps,
            has_begun,
            roll::{self, membership, turn_order},
        },
    },
    model::{Node, Selector, time},
};

/// The nodes that a call is about. Names and ids must have been validated.
#[derive(Clone, Debug)]
pub enum NodePool {
    Nodes(BTreeSet<String>),
    Selector(Selector),
    Roll(String),
}

/// What a request means.
enum RollTarget {
    /// A roll that has yet to be stored, with each node's claim.
    New(Vec<Member>),
    Existing(Vec<Member>),
}

/// Begins a roll, or joins the one that `pool` names. The roll goes on if the stream is dropped.
pub async fn start_roll(
    drains: &Arc<Drains>,
    pool: &NodePool,
    changes: &SettingChanges,
    forcing: Forcing,
) -> Result<Following<RollStep>> {
    let (RollTarget::New(members) | RollTarget::Existing(members), kind) = match resolve(drains, pool, changes).await? {
        target @ RollTarget::New(_) => (target, StepKind::RollStarted),
        target @ RollTarget::Existing(_) => (target, StepKind::RollAttached),
    };
    let Some(first) = members.first() else { return Err(DrainError::EmptyPool) };
    let Membership { id, size, started, settings, .. } = first.membership.clone();
    let settings = settings.updated(changes, size);
    forcing.check(&settings.options)?;
    let now = drains.view.now();
    let undrained = members.iter().filter(|member| member.state(now) < NodeState::Drained).count();

    let (reader, message) = if kind == StepKind::RollStarted {
        drains.leader.leases().check_access().await.map_err(DrainError::NoLease)?;
        // Subscribes before the write that sets the roll off.
        let reader = drains.roll_supervisor.follow(&id);
        store_in_background(drains, members).await?;
        (reader, format!("the roll {id} of {} begins, with {}", count_of_nodes(size), settings.describe()))
    } else {
        if changes.require_resume == Some(true) {
            let is_out = |member: &&Member| matches!(member.state(now), NodeState::Draining | NodeState::Drained);
            turns::note_unresumed(
                drains,
                &members,
                &Vec::from_iter(members.iter().filter(is_out)),
                &Default::default(),
            )
            .await?;
        }
        change_settings(drains, members, changes).await?;
        let message =
            format!("the roll {id} of {} began at {started:.0}, with {}", count_of_nodes(size), settings.describe());
        (drains.roll_supervisor.follow(&id), message)
    };
    drains.roll_supervisor.start(drains, id.clone());

    let step = Report::new(kind, message).into_step(None, 0, now);
    let drained = size.saturating_sub(undrained);
    let opening = RollStep { node: Default::default(), step, is_of_drain: false, drained, total: size };
    Ok(Following { id, steps: reader.into_stream_after(opening) })
}

async fn resolve(drains: &Drains, pool: &NodePool, changes: &SettingChanges) -> Result<RollTarget> {
    drains.require_watches()?;
    let mut rolls = read_rolls(drains).await?;
    let (existing, selector) = match pool {
        NodePool::Roll(id) => {
            let members = rolls.remove(id.as_str()).or_else(|| cached_rolls(drains).remove(id.as_str()));
            (Some(members.ok_or_else(|| DrainError::NoRoll(id.into()))?), String::new())
        }
        NodePool::Nodes(names) => (with_nodes(&rolls, names), String::new()),
        NodePool::Selector(selector) => {
            let selector = selector.canonical();
            let has_it = |members: &&Vec<Member>| members.iter().all(|it| it.membership.selector == selector);
            (rolls.values().find(has_it).cloned(), selector)
        }
    };
    if let Some(members) = existing {
        return joinable(members, changes);
    }
    let nodes = read_pool(drains, pool).await?;
    if let Some(members) = with_nodes(&rolls, &nodes.iter().map(|node| node.meta.name.to_string()).collect()) {
        return joinable(members, changes);
    }
    for node in &nodes {
        check_is_free(node, &rolls)?;
    }

    let size = nodes.len();
    let settings = Settings::default().updated(changes, size);
    let groups = turn_order::groups(&nodes, &settings.by_label)
        .map_err(|node| DrainError::NoGroupLabel { node, label: settings.by_label.clone() })?;
    let id = format!("{:012x}", fastrand::u64(..1 << 48)).into();
    let shared = Membership { id, started: drains.view.now(), size, selector, settings, ..Membership::default() };
    let member = |(node, group): (Arc<Node>, _)| {
        let membership = Membership { node_uid: node.meta.uid.clone(), group, ..shared.clone() };
        Member::new(node, membership)
    };
    Ok(RollTarget::New(nodes.into_iter().zip(groups).map(member).collect()))
}

/// The pool's nodes, by name.
async fn read_pool(drains: &Drains, pool: &NodePool) -> Result<Vec<Arc<Node>>> {
    let limit = drains.config.max_roll_nodes.get();
    let check_size = |count| if count > limit { Err(DrainError::PoolTooLarge { count, limit }) } else { Ok(()) };
    let mut nodes: Vec<Arc<Node>> = match pool {
        NodePool::Roll(_) => Vec::new(),
        NodePool::Nodes(names) => {
            check_size(names.len())?;
            let reads =
                stream::iter(names.clone()).map(|name| async move { drains.read_node(&name).await.map(Arc::new) });
            reads.buffered(PARALLEL_REQUESTS).try_collect().await?
        }
        NodePool::Selector(selector) => {
            let selector = selector.to_string();
            drains.api.list(None, Some(("labelSelector", &selector)), Freshness::Current, |_| true).await?.objects
        }
    };
    check_size(nodes.len())?;
    if nodes.is_empty() {
        return Err(DrainError::EmptyPool);
    }
    nodes.sort_unstable_by(|a, b| a.meta.name.cmp(&b.meta.name));
    Ok(nodes)
}

/// Stores the roll in a task of its own, so that a caller who hangs up leaves no half of it.
async fn store_in_background(drains: &Arc<Drains>, members: Vec<Member>) -> Result<()> {
    let (sender, receiver) = oneshot::channel();
    let shared = drains.clone();
    drains.lifecycle.spawn_graceful(async move {
        let drains = shared;
        let Some(id) = members.first().map(|member| member.membership.id.clone()) else { return };
        let stored = tokio::time::timeout(CLAIM_TIMEOUT, store_roll(&drains, members)).await;
        let stored = stored.unwrap_or(Err(DrainError::RollNotStored));
        if stored.is_err() {
            // Where this fails too, a supervisor removes the claims later.
            let _ = turns::end(&drains, &id, &RollEnding::new(RollOutcome::Cancelled, drains.view.now())).await;
        }
        let _ = sender.send(stored);
    });
    let begun = receiver.await.unwrap_or(Err(DrainError::RollNotStored))?;
    // A late cache is no failure, since the roll is stored. The reconciler waits for it.
    let _ = drains.until_cached(&begun).await;
    Ok(())
}

/// Claims every node, and then takes the first a stage further, which begins the roll. Returns that node.
async fn store_roll(drains: &Drains, members: Vec<Member>) -> Result<Node> {
    let mut members = members.into_iter();
    let Some(mut first) = members.next() else { return Err(DrainError::EmptyPool) };
    // Claims one node alone, so that of two equal calls one wins.
    first.node = claim(drains, first.clone()).await?.into();
    let claims = stream::iter(members).map(|member| claim(drains, member)).buffer_unordered(PARALLEL_REQUESTS);
    // Lets all finish first, or a claim could land after the others have been removed.
    for claimed in claims.collect::<Vec<_>>().await {
        claimed?;
    }

    let Member { node, membership, .. } = first;
    let begin = |node: &Node| {
        let stored = Membership::of(node).filter(|stored| stored.id == membership.id);
        let stored = stored.ok_or(DrainError::RollNotStored)?;
        Ok(Edit { patch: Some(Membership { stage: MemberStage::Waiting, ..stored }.patch(node, None)), outcome: () })
    };
    let (node, ()) = drains.edit_node(Arc::unwrap_or_clone(node), begin).await?;
    let detail = format!("{}, with {}", count_of_nodes(membership.size), membership.settings.describe());
    turns::announce(drains, &membership.id, "RollStarted", &detail);
    Ok(node)
}

async fn claim(drains: &Drains, member: Member) -> Result<Node> {
    let edit = |node: &Node| {
        if let Some(other) = Membership::of(node).filter(|other| other.ending.is_none()) {
            return Err(DrainError::NodeInRoll { node: node.meta.name.clone(), roll: other.id });
        }
        let claim = Membership { node_uid: node.meta.uid.clone(), ..member.membership.clone() };
        Ok(Edit { patch: Some(claim.patch(node, None)), outcome: () })
    };
    Ok(drains.edit_node((*member.node).clone(), edit).await?.0)
}

/// Applies `changes` to each member, and to the drains that the roll has under way.
async fn change_settings(drains: &Drains, members: Vec<Member>, changes: &SettingChanges) -> Result<()> {
    let change = |member: Member| async move {
        let edit = |node: &Node| {
            let stored = Membership::of(node).filter(|it| it.id == member.membership.id && it.ending.is_none());
            let Some(mut membership) = stored else { return Ok(Edit { patch: None, outcome: () }) };
            let settings = membership.settings.updated(changes, membership.size);
            if settings == membership.settings {
                return Ok(Edit { patch: None, outcome: () });
            }
            membership.settings = settings;
            let mut drain = membership.own_ongoing_drain(node, drains.view.now());
            if let Some(drain) = &mut drain {
                drain.options = drain.options.updated(&changes.options);
            }
            Ok(Edit { patch: Some(membership.patch(node, drain.as_ref())), outcome: () })
        };
        match drains.edit_node((*member.node).clone(), edit).await {
            Ok((node, ())) if node.meta.version != member.node.meta.version => drains.until_cached(&node).await,
            Err(error) if !error.is_node_missing() => Err(error),
            _ => Ok(()),
        }
    };
    stream::iter(members).map(change).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
}

/// The roll whose nodes are these: all that it began with, or all that it still has.
fn with_nodes(rolls: &Rolls, names: &BTreeSet<String>) -> Option<Vec<Member>> {
    let is_it = |members: &&Vec<Member>| {
        members.iter().all(|member| {
            names.contains(member.node.meta.name.as_str())
                && (names.len() == members.len() || names.len() == member.membership.size)
        })
    };
    rolls.values().find(is_it).cloned()
}

fn joinable(members: Vec<Member>, changes: &SettingChanges) -> Result<RollTarget> {
    let Some(Member { node, membership, .. }) = members.first() else { return Err(DrainError::EmptyPool) };
    if !has_begun(&members) {
        return Err(DrainError::NodeInRoll { node: node.meta.name.clone(), roll: membership.id.clone() });
    }
    if changes.by_label.as_ref().is_some_and(|label| *label != membership.settings.by_label) {
        return Err(DrainError::GroupLabelChanged(membership.id.clone()));
    }
    Ok(RollTarget::Existing(members))
}

/// An ended roll's node is free only once all the others have the ending too, or they would go on without it.
fn check_is_free(node: &Node, rolls: &Rolls) -> Result<()> {
    let name = node.meta.name.clone();
    if let Some(version) = membership::newer_format(node) {
        let problem = format!("its annotation {} has format {version}, from a newer podherd", membership::KEY);
        return Err(DrainError::NewerFormat { node: name, problem });
    }
    match Membership::of(node) {
        Some(other) if rolls.contains_key(&other.id) => Err(DrainError::NodeInRoll { node: name, roll: other.id }),
        _ => Ok(()),
    }
}

fn count_of_nodes(count: usize) -> String {
    if count == 1 { "1 node".into() } else { format!("{count} nodes") }
}

/// A dry run: the order of the nodes, and each one's first plan. The plans are made as the caller reads them, each as if that node went first.
pub async fn preview_roll(
    drains: &Arc<Drains>,
    pool: &NodePool,
    changes: &SettingChanges,
) -> Result<BoxStream<'static, RollStep>> {
    let (members, is_new) = match resolve(drains, pool, changes).await? {
        RollTarget::New(members) => (members, true),
        RollTarget::Existing(members) => (members, false),
    };
    let Some(first) = members.first() else { return Ok(futures::stream::empty().boxed()) };
    let (id, total) = (&first.membership.id, first.membership.size);
    let settings = first.membership.settings.updated(changes, total);
    let message = if is_new {
        format!("{} would be drained in this order, with {}", count_of_nodes(total), settings.describe())
    } else {
        format!("the roll {id} would go on with its waiting nodes in this order, with {}", settings.describe())
    };

    let now = drains.view.now();
    let drained = total.saturating_sub(members.iter().filter(|it| it.state(now) < NodeState::Drained).count());
    let mut waiting = Vec::from_iter(members.iter().filter(|member| member.state(now) == NodeState::Waiting));
    turn_order::sort(&mut waiting, &**drains);
    let waiting = Vec::from_iter(waiting.into_iter().cloned());
    let drains = drains.clone();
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

fn preview_node(drains: &Drains, member: &Member, place: usize, settings: &Settings) -> Vec<Step> {
    let (node, now) = (&member.node, drains.view.now());
    let existing = DrainRecord::in_force(node, now).filter(|record| record.is_open(now));
    let mut new = DrainRecord::begin(node, None, None, now);
    new.options = settings.options.clone();
    let record = existing.clone().unwrap_or(new);
    let pods = drains.view.cache().pods_on(&node.meta.name).cloned().collect();
    let mut steps = drain_steps::dry_run(&node_reader::gather(drains, node.clone(), record, pods, now), &drains.config);

    let cost = drains.cost_of(node);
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
