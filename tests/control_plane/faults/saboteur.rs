//! The faults, and the podherd that suffers them.

use std::time::Duration;

use jiff::Timestamp;
use tempfile::{NamedTempFile, TempDir};

use super::{Incarnation, World, workload};
use crate::support::*;

/// A log this short makes slow subscribers fall out of it. The grace period outlasts an unnoticed stall.
const CONFIG: &str = "
watch: {heartbeat_interval: 200ms, upstream_timeout: 1s, missing_after: 5s}
limits: {log_bytes: 65536}
";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fault {
    Kill,
    /// The second time, while it starts and catches up.
    KillTwice,
    Upstream(Break),
    Subscribers(Break),
    RestartApiServer,
    CompactWhileCut,
    CompactWhileKilled,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Break {
    Cut,
    Stall,
}

impl Fault {
    pub const ALL: [Self; 9] = [
        Self::Kill,
        Self::KillTwice,
        Self::Upstream(Break::Cut),
        Self::Upstream(Break::Stall),
        Self::Subscribers(Break::Cut),
        Self::Subscribers(Break::Stall),
        Self::RestartApiServer,
        Self::CompactWhileCut,
        Self::CompactWhileKilled,
    ];

    /// An API server that restarts can't replay what came before, compacted or not.
    pub fn loses_history(self) -> bool {
        matches!(self, Self::RestartApiServer | Self::CompactWhileCut | Self::CompactWhileKilled)
    }
}

pub struct Saboteur<'a> {
    world: &'a World,
    rng: fastrand::Rng,
    data: TempDir,
    kubeconfig: NamedTempFile,
    upstream: Proxy,
    running: Option<(Podherd, Proxy)>,
    outage_began: Option<Timestamp>,
}

impl<'a> Saboteur<'a> {
    pub async fn new(world: &'a World, rng: fastrand::Rng) -> Self {
        let upstream = Proxy::to(world.cluster.address()).await;
        let kubeconfig = world.cluster.kubeconfig_with(Some(&upstream.address), None);
        let data = TempDir::new().unwrap();
        let mut this = Self { world, rng, data, kubeconfig, upstream, running: None, outage_began: None };
        this.start().await;
        this
    }

    pub async fn begin(&mut self, fault: Fault) {
        let link = |how| if how == Break::Cut { Link::Cut } else { Link::Stalled };
        // So that it falls among the workload's requests.
        tokio::time::sleep(Duration::from_millis(self.rng.u64(..100))).await;
        match fault {
            Fault::Kill | Fault::KillTwice | Fault::CompactWhileKilled => self.kill().await,
            Fault::Upstream(how) => self.break_upstream(link(how)).await,
            Fault::CompactWhileCut => self.break_upstream(Link::Cut).await,
            Fault::Subscribers(how) => self.downstream().set(link(how)),
            Fault::RestartApiServer => {
                self.world.cluster.control("stop-apiserver").await;
                self.await_admission().await;
                self.end_outage();
                self.world.cluster.control("start-apiserver").await;
            }
        }
    }

    pub async fn end(&mut self, fault: Fault) {
        if matches!(fault, Fault::CompactWhileCut | Fault::CompactWhileKilled) {
            for command in ["stop-apiserver", "compact", "start-apiserver"] {
                self.world.cluster.control(command).await;
            }
        }
        match fault {
            Fault::Kill | Fault::CompactWhileKilled => self.start().await,
            Fault::KillTwice => {
                self.start().await;
                tokio::time::sleep(Duration::from_millis(self.rng.u64(..1500))).await;
                self.kill().await;
                self.start().await;
            }
            Fault::Upstream(_) | Fault::CompactWhileCut => {
                self.end_outage();
                // A request on a pooled connection that is still stalled would take a minute to time out.
                self.upstream.set(Link::Cut);
                tokio::time::sleep(Duration::from_millis(50)).await;
                self.upstream.set(Link::Open);
            }
            Fault::Subscribers(_) => self.downstream().set(Link::Open),
            Fault::RestartApiServer => {}
        }
    }

    /// Returns a time up to which podherd has stored everything, once it says that it is live.
    pub async fn settle(&self) -> Timestamp {
        let began = Timestamp::now();
        let marker = workload::marker(self.world).await;
        eventually("the marker's verdict", async || self.world.has_verdict(0, &marker).then_some(())).await;
        within("a live heartbeat", self.heartbeat(true)).await;
        began
    }

    async fn start(&mut self) {
        let args = ["--data-dir", self.data.path().to_str().unwrap()];
        let server = Podherd::spawn(self.kubeconfig.path(), CONFIG, &args).await;
        let proxy = Proxy::to(server.grpc.clone()).await;
        let mut current = self.world.server.lock();
        *current =
            Incarnation { number: current.number + 1, direct: server.grpc.clone(), proxied: proxy.address.clone() };
        self.running = Some((server, proxy));
    }

    async fn kill(&mut self) {
        self.running.take().unwrap().0.kill().await;
    }

    fn downstream(&self) -> &Proxy {
        &self.running.as_ref().unwrap().1
    }

    async fn break_upstream(&mut self, link: Link) {
        self.upstream.set(link);
        self.await_admission().await;
    }

    /// Keeps the outage up until podherd admits it. If it never does, the checker says so.
    async fn await_admission(&mut self) {
        self.outage_began = Some(Timestamp::now());
        let _ = tokio::time::timeout(PATIENCE, self.heartbeat(false)).await;
    }

    fn end_outage(&mut self) {
        self.world.record.lock().outages.push(self.outage_began.take().unwrap()..Timestamp::now());
    }

    /// Waits until the witness gets such a heartbeat.
    async fn heartbeat(&self, live: bool) {
        let since = Timestamp::now();
        let has_come = || {
            let record = self.world.record.lock();
            record.histories[0].heartbeats().last().is_some_and(|(time, beat)| time > since && beat.live == live)
        };
        while !has_come() {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }
}
