//! Beginning a roll, joining the one that a request names, and the dry run of either.

use std::{collections::BTreeSet, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::{LABELLING_TIMEOUT, announce, no_roll, node_writes, roll_store::Rolls};
use crate::{
    api::{DrainNodesResponse, DrainStep},
    cluster::Requester,
    drain::{
        Drains, Forcing, PARALLEL_REQUESTS, Result, RollStep, SettingChanges, Settings, Step, node_reader,
        node_requests::left_alone,
        plan::{
            DrainRecord, Report, drain_steps,
            roll::{
                PoolLookups, capacity,
                marks::{self, Marks},
                record::{Member, RollRecord, Stage, Trial, VERSION},
                roll_steps::report_of,
                turn_order,
            },
        },
    },
    error::{Error, Steps},
    model::{Node, Selector, counted, time},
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
    record: Arc<RollRecord>,
    /// The roll has yet to be stored.
    is_new: bool,
}

/// Begins a roll, or joins the one that `pool` names. The roll goes on if the stream is dropped.
pub async fn start_roll(
    drains: &Arc<Drains>,
    pool: &NodePool,
    changes: &SettingChanges,
    forcing: Forcing,
) -> Result<Steps<DrainNodesResponse>> {
    let RollTarget { mut record, is_new } = resolve(drains, pool, changes).await?;
    forcing.check(&record.settings.updated(changes, record.size).options)?;
    let planned_id = record.id.clone();
    if is_new {
        drains.check_lease_access().await?;
        record = drains.edit_rolls(|rolls| add_or_join(rolls, &record, changes, forcing)).await?;
    }
    let is_new = is_new && record.id == planned_id;
    if !is_new {
        record = apply_changes(drains, record, changes).await?;
    }
    let RollRecord { id, size, started, .. } = &*record;
    // Subscribes before the write that sets the roll off.
    let reader = drains.roll_supervisor.follow(id);
    if !record.has_begun && record.ending.is_none() {
        begin_in_background(drains, record.clone()).await?;
    }
    drains.roll_supervisor.start(drains, id.clone());

    let (reason, when) =
        if is_new { ("Started", "begins".into()) } else { ("Attached", format!("began at {started:.0}")) };
    let message = format!("the roll {id} of {} {when}, with {}", counted(*size, "node"), record.settings.describe());
    let step = Report::new(DrainStep::Rolling, reason, message).into_step(None, 0, drains.view.now());
    let drained = record.count_drained();
    let opening = RollStep { node: Default::default(), step, is_of_drain: false, drained, total: *size };
    let id = id.clone();
    Ok(reader.into_stream_after(opening).map_ok(move |step| step.into_message(&id)).boxed())
}

async fn resolve(drains: &Drains, pool: &NodePool, changes: &SettingChanges) -> Result<RollTarget> {
    drains.require_watches()?;
    let rolls = drains.read_rolls().await?;
    let (existing, selector) = match pool {
        NodePool::Roll(id) => (Some(rolls.get(id.as_str()).ok_or_else(|| no_roll(id))?), String::new()),
        NodePool::Nodes(names) => (with_nodes(&rolls, names.iter().map(String::as_str).collect()), String::new()),
        NodePool::Selector(selector) => {
            let selector = selector.canonical();
            (ongoing(&rolls).find(|roll| roll.selector == selector), selector)
        }
    };
    if let Some(record) = existing {
        return Ok(RollTarget { record: joinable(record, changes)?, is_new: false });
    }
    let nodes = read_pool(drains, pool).await?;
    if let Some(record) = with_nodes(&rolls, nodes.iter().map(|node| node.meta.name.as_str()).collect()) {
        return Ok(RollTarget { record: joinable(record, changes)?, is_new: false });
    }
    if changes.unpause {
        return Err(Error::not_found("ROLL_NOT_FOUND", "these nodes have no roll to unpause"));
    }
    for node in &nodes {
        check_marks(node, drains)?;
    }
    let record = new_record(drains, &nodes, selector, changes)?;
    check_is_free(&record, &rolls)?;
    Ok(RollTarget { record: Arc::new(record), is_new: true })
}

fn new_record(drains: &Drains, nodes: &[Arc<Node>], selector: String, changes: &SettingChanges) -> Result<RollRecord> {
    let now = drains.view.now();
    let settings = Settings::default().updated(changes, nodes.len());
    let is_skipped = |node: &Node| !settings.lift_other_cordons && capacity::has_others_cordon(node, now);
    let groups = turn_order::groups(nodes, &settings.by_label, is_skipped)
        .map_err(|node| Error::invalid("by_label", format!("the node {node} has no label {}", settings.by_label)))?;
    let member = |(node, group): (&Arc<Node>, _)| {
        let is_spare = is_skipped(node);
        Member { is_spare, stage: if is_spare { Stage::Skipped } else { Stage::Waiting }, ..Member::new(node, group) }
    };
    let mut record = RollRecord {
        id: format!("{:012x}", fastrand::u64(..1 << 48)).into(),
        started: now,
        size: nodes.len(),
        selector,
        members: nodes.iter().zip(groups).map(member).collect(),
        settings,
        ..RollRecord::default()
    };
    let cache = drains.view.cache();
    record.newest_outsider = capacity::newest_of(cache.nodes.iter().filter(|node| record.member(node).is_none()));
    Ok(record)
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

/// Returns the roll that the call is to follow, which is another if an equal call has come first.
fn add_or_join(
    rolls: &mut Rolls,
    new: &Arc<RollRecord>,
    changes: &SettingChanges,
    forcing: Forcing,
) -> Result<Arc<RollRecord>> {
    if let Some(equal) = with_nodes(rolls, new.members.iter().map(|member| member.name.as_str()).collect()) {
        forcing.check(&equal.settings.options)?;
        return joinable(equal, changes);
    }
    check_is_free(new, rolls)?;
    rolls.insert(new.id.clone(), new.clone());
    Ok(new.clone())
}

/// Begins the roll in a task of its own, so that a caller who hangs up leaves no half of it.
///
/// Only a call labels nodes, and a roll touches no node without the label. So a record alone can't drain one.
async fn begin_in_background(drains: &Arc<Drains>, record: Arc<RollRecord>) -> Result<()> {
    let (sender, receiver) = oneshot::channel();
    let shared = drains.clone();
    drains.lifecycle.spawn_graceful(Requester::inherit(async move {
        let drains = shared;
        let labelled = tokio::time::timeout(LABELLING_TIMEOUT, node_writes::label_members(&drains, &record)).await;
        let labelled = labelled.unwrap_or_else(|_| Err(not_stored()));
        let result = match labelled {
            Ok(()) => begin(&drains, &record).await,
            Err(error) => {
                // Where this fails too, a supervisor ends the roll later.
                let _ = super::cancel_roll(&drains, &record.id).await;
                Err(error)
            }
        };
        let _ = sender.send(result);
    }));
    receiver.await.unwrap_or_else(|_| Err(not_stored()))
}

async fn begin(drains: &Drains, record: &RollRecord) -> Result<()> {
    drains.edit_roll(&record.id, |record| record.has_begun = true).await?;
    let detail = format!("{}, with {}", counted(record.size, "node"), record.settings.describe());
    announce(drains, &record.id, "RollStarted", &detail);
    Ok(())
}

/// Applies `changes` to the record, and to the drains that the roll has under way.
async fn apply_changes(drains: &Drains, record: Arc<RollRecord>, changes: &SettingChanges) -> Result<Arc<RollRecord>> {
    // Ends only a pause that the caller can have known of.
    let pause_to_end = record.pause.as_ref().filter(|_| changes.unpause);
    let has_changes = pause_to_end.is_some() || record.settings.updated(changes, record.size) != record.settings;
    if record.ending.is_some() {
        return Ok(record);
    }
    let change = |record: &mut RollRecord| {
        record.settings = record.settings.updated(changes, record.size);
        if pause_to_end.is_some() && record.pause.as_ref() == pause_to_end {
            record.pause = None;
            record.trial = Trial { since: drains.view.time_of_day(), ..Trial::default() };
        }
    };
    let changed = if has_changes { drains.edit_roll(&record.id, change).await? } else { record.clone() };
    if let Some(why) = pause_to_end {
        announce(drains, &record.id, "RollUnpaused", why);
    }
    node_writes::change_drains(drains, &changed, &changes.options).await?;
    Ok(changed)
}

fn ongoing(rolls: &Rolls) -> impl Iterator<Item = &Arc<RollRecord>> {
    rolls.values().filter(|roll| roll.ending.is_none())
}

/// The roll whose nodes are these: all that it began with, or all that it still has.
fn with_nodes<'a>(rolls: &'a Rolls, names: BTreeSet<&str>) -> Option<&'a Arc<RollRecord>> {
    ongoing(rolls).find(|roll| {
        let present = roll.members.iter().filter(|member| !member.is_deleted && member.stage != Stage::Left);
        let has_all = roll.members.iter().all(|member| names.contains(member.name.as_str()));
        has_all && names.len() == roll.size || present.map(|member| member.name.as_str()).eq(names.iter().copied())
    })
}

fn joinable(record: &Arc<RollRecord>, changes: &SettingChanges) -> Result<Arc<RollRecord>> {
    if changes.by_label.as_ref().is_some_and(|label| *label != record.settings.by_label) {
        let problem = format!("the roll {} goes by another label, which can't be changed while it runs", record.id);
        return Err(Error::invalid("by_label", problem));
    }
    Ok(record.clone())
}

fn check_is_free(new: &RollRecord, rolls: &Rolls) -> Result<()> {
    let uids = BTreeSet::from_iter(new.members.iter().map(|member| &member.uid));
    for roll in ongoing(rolls) {
        if let Some(shared) = roll.members.iter().find(|it| it.stage != Stage::Left && uids.contains(&it.uid)) {
            return Err(in_other_roll(&shared.name, &roll.id));
        }
    }
    Ok(())
}

fn check_marks(node: &Node, drains: &Drains) -> Result<()> {
    if !marks::are_foreign(node, drains.leader.leases().namespace()) {
        return Ok(());
    }
    let Marks { version, namespace, .. } = Marks::of(node);
    if version > VERSION {
        return Err(left_alone(
            node,
            format!("its annotation {} has format {version}, from a newer podherd", marks::KEY),
        ));
    }
    let roll =
        format!("{} of a podherd whose leases.namespace is {namespace}", marks::roll_id(node).unwrap_or_default());
    Err(in_other_roll(&node.meta.name, &roll))
}

fn empty_pool() -> Error {
    Error::not_found("NODE_NOT_FOUND", "no node matches the label selector")
}

fn not_stored() -> Error {
    let message = "the roll could not label its nodes in time, and has not begun; call again";
    Error::unavailable("API_SERVER_UNAVAILABLE", message)
}

fn in_other_roll(node: &str, roll: &str) -> Error {
    let rule = "two rolls can't share a node; join that one or cancel it";
    Error::precondition("NODE_IN_ROLL", format!("the node {node} is part of the roll {roll}, and {rule}"))
}

/// A dry run: the order of the nodes, and each one's first plan. The plans are made as the caller reads them, each as if that node went first.
pub async fn preview_roll(
    drains: &Arc<Drains>,
    pool: &NodePool,
    changes: &SettingChanges,
) -> Result<Steps<DrainNodesResponse>> {
    let RollTarget { record, is_new } = resolve(drains, pool, changes).await?;
    let (total, drained) = (record.size, record.count_drained());
    let settings = record.settings.updated(changes, total);
    let message = if is_new {
        format!("{} would be drained in this order, with {}", counted(total, "node"), settings.describe())
    } else {
        format!("the roll {} would go on with its waiting nodes in this order, with {}", record.id, settings.describe())
    };

    let now = drains.view.now();
    let with_node = |member: &Member| Some((member.clone(), drains.view.cache().nodes.get(&member.uid)?.clone()));
    let mut waiting =
        Vec::from_iter(record.members.iter().filter(|it| it.stage < Stage::Draining).filter_map(with_node));
    let lifts = settings.lift_other_cordons;
    let is_skipped = move |member: &Member| member.stage == Stage::Skipped && !lifts;
    waiting.sort_by_cached_key(|(member, node)| (is_skipped(member), turn_order::key(member, node, &**drains)));
    let drains = drains.clone();
    let steps = async_stream::stream! {
        let step = Report::new(DrainStep::Planned, "Roll", message).into_step(None, 0, now);
        yield RollStep { node: Default::default(), step, is_of_drain: false, drained, total };
        for (index, (member, node)) in waiting.iter().enumerate() {
            let steps = if is_skipped(member) {
                vec![report_of(member, member.state()).into_step(None, 0, now)]
            } else {
                preview_node(&drains, member, node, index + 1, &settings)
            };
            for step in steps {
                yield RollStep { node: member.name.clone(), step, is_of_drain: true, drained, total };
            }
            tokio::task::yield_now().await;
        }
    };
    Ok(steps.map(|step| Ok(step.into_message(""))).boxed())
}

fn preview_node(drains: &Drains, member: &Member, node: &Arc<Node>, place: usize, settings: &Settings) -> Vec<Step> {
    let now = drains.view.now();
    let existing = DrainRecord::in_force(node, now).filter(|record| record.is_open(now));
    let mut new = DrainRecord::begin(node, None, None, now);
    new.options = settings.options.clone();
    let record = existing.clone().unwrap_or(new);
    let pods = drains.view.cache().pods_on(&node.meta.name).cloned().collect();
    let mut steps = drain_steps::dry_run(&node_reader::gather(drains, node.clone(), record, pods, now), &drains.config);

    let cost = drains.cost_of(node);
    let mut message = format!("it would be number {place}");
    if !settings.by_label.is_empty() {
        message += &format!(", with {}={}", settings.by_label, member.group.value);
    }
    message += &format!("; pods to leave: {}", cost.pods);
    if cost.tasks > 0 {
        let work = time::friendly(std::time::Duration::from_secs(cost.work.as_secs()));
        message += &format!("; unfinished tasks: {}, which have run for {work} in all", cost.tasks);
    }
    if let Some(problem) = capacity::why_down(node) {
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
