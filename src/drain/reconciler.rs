//! One drain on one replica: read the cache, plan, report, and as the leader act, until the drain ends.

use std::sync::Arc;

use super::{
    Drains, Key, Result, Step,
    follower::FollowerState,
    leader::LeaderState,
    logs::Log,
    plan::{
        alarm::Alarm,
        status::{self, Ending},
    },
    progress::Progress,
    watch::Watch,
};
use crate::cluster::LeaseGuard;

pub struct Reconciler {
    drains: Arc<Drains>,
    key: Key,
    watch: Watch,
    progress: Progress,
}

enum Role<'a> {
    /// Reports what the cache and the leader's notes show, and contends for the Lease.
    Follower(&'a mut FollowerState),
    /// Holds the Lease, and carries the plan out.
    Leader(&'a mut LeaderState),
}

/// Why the loop has stopped in its present role.
enum Exit {
    Ended(Ending),
    Elected(Box<LeaseGuard>),
    ShuttingDown,
}

impl Reconciler {
    pub(super) fn new(drains: Arc<Drains>, key: Key, log: Log<Step>) -> Self {
        let watch = Watch::new(drains.clone(), key.clone());
        let progress = Progress::new(key.node.clone(), log);
        Self { drains, key, watch, progress }
    }

    /// Returns how the drain has ended, or `None` if podherd shuts down first.
    pub async fn run(mut self) -> Option<Result<()>> {
        let mut exit = self.follow().await;
        loop {
            exit = match exit {
                Exit::ShuttingDown => return None,
                Exit::Ended(ending) => return Some(self.progress.finish(ending, self.drains.view.now())),
                Exit::Elected(guard) => match self.lead(*guard).await {
                    Some(exit) => exit,
                    None => self.follow().await,
                },
            };
        }
    }

    async fn follow(&mut self) -> Exit {
        let mut follower = FollowerState::new(self.drains.clone(), self.key.clone());
        self.reconcile(Role::Follower(&mut follower)).await
    }

    /// Leads for as long as the Lease is held. `None` if it is lost.
    async fn lead(&mut self, guard: LeaseGuard) -> Option<Exit> {
        let cluster = self.drains.view.name().to_owned();
        let node = self.key.node.to_string();
        let lease = self.key.lease();
        tracing::info!(cluster, node, lease, "driving a drain");
        let work = async {
            let mut leader = LeaderState::take_over(self.drains.clone(), &node).await;
            let exit = self.reconcile(Role::Leader(&mut leader)).await;
            leader.finish_requests(&mut self.progress).await;
            exit
        };
        let exit = guard.run(work).await;
        if exit.is_none() {
            tracing::warn!(cluster, node, lease, "lost the lease");
        }
        exit
    }

    async fn reconcile(&mut self, mut role: Role<'_>) -> Exit {
        let lifecycle = self.drains.lifecycle.clone();
        let passes = async {
            loop {
                if let Some(exit) = self.pass(&mut role).await {
                    return exit;
                }
                self.watch.debounce().await;
            }
        };
        lifecycle.unless_stopping(passes).await.unwrap_or(Exit::ShuttingDown)
    }

    /// Reads the cache, does what that calls for, and waits for a reason to do so again.
    async fn pass(&mut self, role: &mut Role<'_>) -> Option<Exit> {
        if let Role::Leader(leader) = role {
            leader.note_answers(&mut self.progress);
        }
        let view = self.watch.read();
        let deleted = self.watch.take_deleted_pods();
        if let Role::Follower(follower) = role {
            follower.note_removals(view.as_ref().ok(), &deleted, &mut self.progress);
        }
        let view = match view {
            Ok(view) => view,
            Err(ending) => return Some(Exit::Ended(ending)),
        };

        let pause = self.watch.pause(&view);
        let mut alarm = Alarm::new(view.now);
        alarm.add(view.record.deadline());
        alarm.add(status::callers_deadline(&view.record));
        match role {
            Role::Follower(follower) => {
                follower.step(&view, pause, &mut self.progress, &mut alarm);
                tokio::select! {
                    biased;
                    acquired = follower.acquire() => return acquired.map(|guard| Exit::Elected(Box::new(guard))),
                    () = self.watch.changed(alarm.time()) => {}
                }
            }
            Role::Leader(leader) => {
                leader.step(&view, pause, &mut self.progress, &mut alarm).await;
                tokio::select! {
                    () = leader.next_answer(&mut self.progress) => {}
                    () = self.watch.changed(alarm.time()) => {}
                }
            }
        }
        None
    }
}
