//! Beginning a roll, joining the one that a request names, and the dry run of either.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::{
    no_roll,
    pool_reader::{Rolls, cached_rolls, read_rolls},
    turns,
};
use crate::{
    api::{DrainNodesResponse, DrainStep},
    drain::{
        Drains, Forcing, NodeState, PARALLEL_REQUESTS, Result, RollOutcome, RollStep, SettingChanges, Settings, Step,
        node_reader,
        node_requests::{Edit, left_alone},
        plan::{
            CLAIM_TIMEOUT, DrainRecord, Member, MemberStage, Membership, PoolLookups, Report, RollEnding, drain_steps,
            has_begun,
            roll::{self, membership, turn_order},
        },
    },
    error::{Error, Steps},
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
struct RollTarget {
    members: Vec<Member>,
    /// The roll has yet to be stored, and its members are each node's claim.
    is_new: bool,
}

/// Begins a roll, or joins the one that `pool` names. The roll goes on if the stream is dropped.
pub async fn start_roll(
    drains: &Arc<Drains>,
    pool: &NodePool,
    changes: &SettingChanges,
    forcing: Forcing,
) -> Result<Steps<DrainNodesResponse>> {
    let RollTarget { members, is_new } = resolve(drains, pool, changes).await?;
    let Some(first) = members.first() else { return Err(empty_pool()) };
    let Membership { id, size, started, settings, .. } = first.membership.clone();
    let settings = settings.updated(changes, size);
    forcing.check(&settings.options)?;
    let now = drains.view.now();
    let undrained = members.iter().filter(|member| member.state(now) < NodeState::Drained).count();

    let (reader, message) = if is_new {
        drains.check_lease_access().await?;
        // Subscribes before the write that sets the roll off.
        let reader = drains.roll_supervisor.follow(&id);
        store_in_background(drains, members).await?;
        (reader, format!("the roll {id} of {} begins, with {}", count_of_nodes(size), settings.describe()))
    } else {
        if changes.require_resume == Some(true) {
            let is_out = |member: &&Member| matches!(member.state(now), NodeState::Draining | NodeState::Drained);
            let out = Vec::from_iter(members.iter().filter(is_out));
            turns::note_unresumed(drains, &members, &out, &Default::default()).await?;
        }
        change_settings(drains, members, changes).await?;
        let message =
            format!("the roll {id} of {} began at {started:.0}, with {}", count_of_nodes(size), settings.describe());
        (drains.roll_supervisor.follow(&id), message)
    };
    drains.roll_supervisor.start(drains, id.clone());

    let reason = if is_new { "Started" } else { "Attached" };
    let step = Report::new(DrainStep::Rolling, reason, message).into_step(None, 0, now);
    let drained = size.saturating_sub(undrained);
    let opening = RollStep { node: Default::default(), step, is_of_drain: false, drained, total: size };
    Ok(reader.into_stream_after(opening).map_ok(move |step| step.into_message(&id)).boxed())
}

async fn resolve(drains: &Drains, pool: &NodePool, changes: &SettingChanges) -> Result<RollTarget> {
    drains.require_watches()?;
    let mut rolls = read_rolls(drains).await?;
    let (existing, selector) = match pool {
        NodePool::Roll(id) => {
            let members = rolls.remove(id.as_str()).or_else(|| cached_rolls(drains).remove(id.as_str()));
            (Some(members.ok_or_else(|| no_roll(id))?), String::new())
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
        .map_err(|node| Error::invalid("by_label", format!("the node {node} has no label {}", settings.by_label)))?;
    let id = format!("{:012x}", fastrand::u64(..1 << 48)).into();
    let shared = Membership { id, started: drains.view.now(), size, selector, settings, ..Membership::default() };
    let member = |(node, group): (Arc<Node>, _)| {
        let membership = Membership { node_uid: node.meta.uid.clone(), group, ..shared.clone() };
        Member::new(node, membership)
    };
    Ok(RollTarget { members: nodes.into_iter().zip(groups).map(member).collect(), is_new: true })
}

/// The pool's nodes, by name.
async fn read_pool(drains: &Drains, pool: &NodePool) -> Result<Vec<Arc<Node>>> {
    let limit = drains.config.max_roll_nodes.get();
    let check_size = |count| {
        let message = format!("{count} nodes are selected, and a roll takes at most {limit} (drain.max_roll_nodes)");
        if count > limit { Err(Error::over_limit(message)) } else { Ok(()) }
    };
    let mut nodes: Vec<Arc<Node>> = match pool {
        NodePool::Roll(_) => Vec::new(),
        NodePool::Nodes(names) => {
            check_size(names.len())?;
            let reads =
                stream::iter(names.clone()).map(|name| async move { drains.read_node(&name).await.map(Arc::new) });
            reads.buffered(PARALLEL_REQUESTS).try_collect().await?
        }
        NodePool::Selector(selector) => drains.read_nodes(&selector.to_string()).await?,
    };
    check_size(nodes.len())?;
    if nodes.is_empty() {
        return Err(empty_pool());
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
        let stored = stored.unwrap_or_else(|_| Err(not_stored()));
        if stored.is_err() {
            // Where this fails too, a supervisor removes the claims later.
            let _ = turns::end(&drains, &id, &RollEnding::new(RollOutcome::Cancelled, drains.view.now())).await;
        }
        let _ = sender.send(stored);
    });
    let begun = receiver.await.unwrap_or_else(|_| Err(not_stored()))?;
    // A late cache is no failure, since the roll is stored. The reconciler waits for it.
    let _ = drains.until_cached(&begun).await;
    Ok(())
}

/// Claims every node, and then takes the first a stage further, which begins the roll. Returns that node.
async fn store_roll(drains: &Drains, members: Vec<Member>) -> Result<Node> {
    let mut members = members.into_iter();
    let Some(mut first) = members.next() else { return Err(empty_pool()) };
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
        let stored = stored.ok_or_else(not_stored)?;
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
            return Err(in_other_roll(node, &other.id));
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
            Err(error) if !error.is_not_found() => Err(error),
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
    let Some(Member { node, membership, .. }) = members.first() else { return Err(empty_pool()) };
    if !has_begun(&members) {
        return Err(in_other_roll(node, &membership.id));
    }
    if changes.by_label.as_ref().is_some_and(|label| *label != membership.settings.by_label) {
        let problem = format!("the roll {} goes by another label, which can't be changed while it runs", membership.id);
        return Err(Error::invalid("by_label", problem));
    }
    Ok(RollTarget { members, is_new: false })
}

/// An ended roll's node is free only once all the others have the ending too, or they would go on without it.
fn check_is_free(node: &Node, rolls: &Rolls) -> Result<()> {
    if let Some(version) = membership::newer_format(node) {
        let problem = format!("its annotation {} has format {version}, from a newer podherd", membership::KEY);
        return Err(left_alone(node, problem));
    }
    match Membership::of(node) {
        Some(other) if rolls.contains_key(&other.id) => Err(in_other_roll(node, &other.id)),
        _ => Ok(()),
    }
}

fn empty_pool() -> Error {
    Error::not_found("NODE_NOT_FOUND", "no node matches the label selector")
}

fn not_stored() -> Error {
    let message = "the roll could not be stored on its nodes in time, and has not begun; call again";
    Error::unavailable("API_SERVER_UNAVAILABLE", message)
}

fn in_other_roll(node: &Node, roll: &str) -> Error {
    let rule = "two rolls can't share a node; join that one or cancel it";
    Error::precondition("NODE_IN_ROLL", format!("the node {} is part of the roll {roll}, and {rule}", node.meta.name))
}

fn count_of_nodes(count: usize) -> String {
    if count == 1 { "1 node".into() } else { format!("{count} nodes") }
}

/// A dry run: the order of the nodes, and each one's first plan. The plans are made as the caller reads them, each as if that node went first.
pub async fn preview_roll(
    drains: &Arc<Drains>,
    pool: &NodePool,
    changes: &SettingChanges,
) -> Result<Steps<DrainNodesResponse>> {
    let RollTarget { members, is_new } = resolve(drains, pool, changes).await?;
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
        let step = Report::new(DrainStep::Planned, "Roll", message).into_step(None, 0, now);
        yield RollStep { node: Default::default(), step, is_of_drain: false, drained, total };
        for (index, member) in waiting.iter().enumerate() {
            for step in preview_node(&drains, member, index + 1, &settings) {
                yield RollStep { node: member.node.meta.name.clone(), step, is_of_drain: true, drained, total };
            }
            tokio::task::yield_now().await;
        }
    };
    Ok(steps.map(|step| Ok(step.into_message(""))).boxed())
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
