//! Beginning a roll, or joining the one that a request names.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::sync::oneshot;

use super::{PARALLEL_REQUESTS, Pool, Rolls, count_of_nodes, supervisor, unresumed, writes};
use crate::{
    cluster::Freshness,
    drain::{
        DrainError, Drains, Following, Forcing, Result, RollStep, SettingChanges, Settings, StepKind,
        nodes::Edit,
        plan::{
            roll::{
                Member, NodeState,
                membership::{self, Membership, Outcome, Stage},
                order,
            },
            steps::Report,
        },
    },
    model::Node,
};

/// How long a call may take to claim all its nodes. Claims that are much older are taken for a crash's leftovers.
pub(super) const CLAIM_TIMEOUT: Duration = Duration::from_secs(60);

/// What a request means.
pub(super) enum Target {
    /// A roll that has yet to be stored, with each node's claim.
    New(Vec<Member>),
    Existing(Vec<Member>),
}

impl Drains {
    /// Begins a roll, or joins the one that `pool` names. The roll goes on if the stream is dropped.
    pub async fn start_roll(
        self: &Arc<Self>,
        pool: &Pool,
        changes: &SettingChanges,
        forcing: Forcing,
    ) -> Result<Following<RollStep>> {
        let (Target::New(members) | Target::Existing(members), kind) = match self.resolve(pool, changes).await? {
            target @ Target::New(_) => (target, StepKind::RollStarted),
            target @ Target::Existing(_) => (target, StepKind::RollAttached),
        };
        let Some(first) = members.first() else { return Err(DrainError::EmptyPool) };
        let Membership { id, size, started, settings, .. } = first.membership.clone();
        let settings = settings.updated(changes, size);
        forcing.check(&settings.options)?;
        let now = self.view.now();
        let undrained = members.iter().filter(|member| member.state(now) < NodeState::Drained).count();

        let (reader, message) = if kind == StepKind::RollStarted {
            self.leader.leases().check_access().await.map_err(DrainError::NoLease)?;
            // Subscribes before the write that sets the roll off.
            let reader = self.roll_logs.read(&id);
            self.store_in_background(members).await?;
            (reader, format!("the roll {id} of {} begins, with {}", count_of_nodes(size), settings.describe()))
        } else {
            if changes.require_resume == Some(true) {
                let is_out = |member: &&Member| matches!(member.state(now), NodeState::Draining | NodeState::Drained);
                unresumed::note(self, &members, &Vec::from_iter(members.iter().filter(is_out)), &Default::default())
                    .await?;
            }
            self.change_settings(members, changes).await?;
            let message = format!(
                "the roll {id} of {} began at {started:.0}, with {}",
                count_of_nodes(size),
                settings.describe()
            );
            (self.roll_logs.read(&id), message)
        };
        supervisor::ensure_reconciler(self, &id);

        let step = Report::new(kind, message).into_step(None, 0, now);
        let drained = size.saturating_sub(undrained);
        let opening = RollStep { node: Default::default(), step, is_of_drain: false, drained, total: size };
        Ok(Following { id, steps: stream::iter([Ok(opening)]).chain(reader.into_stream()).boxed() })
    }

    pub(super) async fn resolve(&self, pool: &Pool, changes: &SettingChanges) -> Result<Target> {
        self.require_watches()?;
        let mut rolls = self.read_rolls().await?;
        let (existing, selector) = match pool {
            Pool::Roll(id) => {
                let members = rolls.remove(id.as_str()).or_else(|| self.cached_rolls().remove(id.as_str()));
                (Some(members.ok_or_else(|| DrainError::NoRoll(id.into()))?), String::new())
            }
            Pool::Nodes(names) => (with_nodes(&rolls, names), String::new()),
            Pool::Selector(selector) => {
                let selector = selector.canonical();
                let has_it = |members: &&Vec<Member>| members.iter().all(|it| it.membership.selector == selector);
                (rolls.values().find(has_it).cloned(), selector)
            }
        };
        if let Some(members) = existing {
            return joinable(members, changes);
        }
        let nodes = self.read_pool(pool).await?;
        if let Some(members) = with_nodes(&rolls, &nodes.iter().map(|node| node.meta.name.to_string()).collect()) {
            return joinable(members, changes);
        }
        for node in &nodes {
            check_is_free(node, &rolls)?;
        }

        let size = nodes.len();
        let settings = Settings::default().updated(changes, size);
        let groups = order::groups(&nodes, &settings.by_label)
            .map_err(|node| DrainError::NoGroupLabel { node, label: settings.by_label.clone() })?;
        let id = format!("{:012x}", fastrand::u64(..1 << 48)).into();
        let shared = Membership { id, started: self.view.now(), size, selector, settings, ..Membership::default() };
        let member = |(node, group): (Arc<Node>, _)| {
            let membership = Membership { node_uid: node.meta.uid.clone(), group, ..shared.clone() };
            Member::new(node, membership)
        };
        Ok(Target::New(nodes.into_iter().zip(groups).map(member).collect()))
    }

    /// The pool's nodes, by name.
    async fn read_pool(&self, pool: &Pool) -> Result<Vec<Arc<Node>>> {
        let limit = self.config.max_roll_nodes.get();
        let check_size = |count| if count > limit { Err(DrainError::PoolTooLarge { count, limit }) } else { Ok(()) };
        let mut nodes: Vec<Arc<Node>> = match pool {
            Pool::Roll(_) => Vec::new(),
            Pool::Nodes(names) => {
                check_size(names.len())?;
                let reads =
                    stream::iter(names.clone()).map(|name| async move { self.read_node(&name).await.map(Arc::new) });
                reads.buffered(PARALLEL_REQUESTS).try_collect().await?
            }
            Pool::Selector(selector) => {
                let selector = selector.to_string();
                self.api.list(None, Some(("labelSelector", &selector)), Freshness::Current, |_| true).await?.objects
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
    async fn store_in_background(self: &Arc<Self>, members: Vec<Member>) -> Result<()> {
        let (sender, receiver) = oneshot::channel();
        let drains = self.clone();
        self.lifecycle.spawn_graceful(async move {
            let Some(id) = members.first().map(|member| member.membership.id.clone()) else { return };
            let stored = tokio::time::timeout(CLAIM_TIMEOUT, drains.store(members)).await;
            let stored = stored.unwrap_or(Err(DrainError::RollNotStored));
            if stored.is_err() {
                // Where this fails too, a supervisor removes the claims later.
                let _ = writes::end(&drains, &id, &writes::ending(&drains, Outcome::Cancelled)).await;
            }
            let _ = sender.send(stored);
        });
        let begun = receiver.await.unwrap_or(Err(DrainError::RollNotStored))?;
        // A late cache is no failure, since the roll is stored. The reconciler waits for it.
        let _ = self.until_cached(&begun).await;
        Ok(())
    }

    /// Claims every node, and then takes the first a stage further, which begins the roll. Returns that node.
    async fn store(&self, members: Vec<Member>) -> Result<Node> {
        let mut members = members.into_iter();
        let Some(mut first) = members.next() else { return Err(DrainError::EmptyPool) };
        // Claims one node alone, so that of two equal calls one wins.
        first.node = self.claim(first.clone()).await?.into();
        let claims = stream::iter(members).map(|member| self.claim(member)).buffer_unordered(PARALLEL_REQUESTS);
        // Lets all finish first, or a claim could land after the others have been removed.
        for claimed in claims.collect::<Vec<_>>().await {
            claimed?;
        }

        let Member { node, membership, .. } = first;
        let begin = |node: &Node| {
            let stored = Membership::of(node).filter(|stored| stored.id == membership.id);
            let stored = stored.ok_or(DrainError::RollNotStored)?;
            Ok(Edit { patch: Some(Membership { stage: Stage::Waiting, ..stored }.patch(node, None)), outcome: () })
        };
        let (node, ()) = self.edit_node(Arc::unwrap_or_clone(node), begin).await?;
        let detail = format!("{}, with {}", count_of_nodes(membership.size), membership.settings.describe());
        writes::announce(self, &membership.id, "RollStarted", &detail);
        Ok(node)
    }

    async fn claim(&self, member: Member) -> Result<Node> {
        let edit = |node: &Node| {
            if let Some(other) = Membership::of(node).filter(|other| other.ending.is_none()) {
                return Err(DrainError::NodeInRoll { node: node.meta.name.clone(), roll: other.id });
            }
            let claim = Membership { node_uid: node.meta.uid.clone(), ..member.membership.clone() };
            Ok(Edit { patch: Some(claim.patch(node, None)), outcome: () })
        };
        Ok(self.edit_node((*member.node).clone(), edit).await?.0)
    }

    /// Applies `changes` to each member, and to the drains that the roll has under way.
    async fn change_settings(&self, members: Vec<Member>, changes: &SettingChanges) -> Result<()> {
        let change = |member: Member| async move {
            let edit = |node: &Node| {
                let stored = Membership::of(node).filter(|it| it.id == member.membership.id && it.ending.is_none());
                let Some(mut membership) = stored else { return Ok(Edit { patch: None, outcome: () }) };
                let settings = membership.settings.updated(changes, membership.size);
                if settings == membership.settings {
                    return Ok(Edit { patch: None, outcome: () });
                }
                membership.settings = settings;
                let mut drain = membership.own_ongoing_drain(node, self.view.now());
                if let Some(drain) = &mut drain {
                    drain.options = drain.options.updated(&changes.options);
                }
                Ok(Edit { patch: Some(membership.patch(node, drain.as_ref())), outcome: () })
            };
            match self.edit_node((*member.node).clone(), edit).await {
                Ok((node, ())) if node.meta.version != member.node.meta.version => self.until_cached(&node).await,
                Err(error) if !error.is_node_missing() => Err(error),
                _ => Ok(()),
            }
        };
        stream::iter(members).map(change).buffer_unordered(PARALLEL_REQUESTS).try_collect().await
    }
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

fn joinable(members: Vec<Member>, changes: &SettingChanges) -> Result<Target> {
    let Some(Member { node, membership, .. }) = members.first() else { return Err(DrainError::EmptyPool) };
    if !supervisor::has_begun(&members) {
        return Err(DrainError::NodeInRoll { node: node.meta.name.clone(), roll: membership.id.clone() });
    }
    if changes.by_label.as_ref().is_some_and(|label| *label != membership.settings.by_label) {
        return Err(DrainError::GroupLabelChanged(membership.id.clone()));
    }
    Ok(Target::Existing(members))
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
