//! The faults, and what the record needs to know of them.

use std::time::Duration;

use jiff::Timestamp;
use podherd::api::Heartbeat;
use tokio::time::{sleep, timeout};

use self::{Fault::*, Targets::*};
use super::{calls, replica::Replica, workload, world::World};
use crate::support::{
    Link::{Cut, Open, Stalled},
    record::{Blackout, Outage, Versions},
    *,
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fault {
    Kill(Targets),
    /// The second time, while it starts and catches up.
    KillTwice(Targets),
    Upstream(Link, Targets),
    Subscribers(Link, Targets),
    RestartApiServer,
    CompactWhileCut(Targets),
    CompactWhileKilled(Targets),
    RestartDatabase,
    /// Replicas die with verdicts that they could not commit, and start again together with the database.
    KillWhileDatabaseIsDown(Targets),
    Database(Link, Targets),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Targets {
    One,
    All,
}

impl Fault {
    pub const OF_ONE_REPLICA: &[Self] = &[
        Kill(All),
        KillTwice(All),
        Upstream(Cut, All),
        Upstream(Stalled, All),
        Subscribers(Cut, All),
        Subscribers(Stalled, All),
        RestartApiServer,
        CompactWhileCut(All),
        CompactWhileKilled(All),
    ];

    pub const OF_TWO_REPLICAS: &[Self] = &[
        Kill(All),
        KillTwice(One),
        Upstream(Cut, One),
        Upstream(Stalled, One),
        Subscribers(Cut, One),
        Subscribers(Stalled, One),
        RestartApiServer,
        CompactWhileCut(One),
        CompactWhileCut(All),
        CompactWhileKilled(One),
        CompactWhileKilled(All),
        RestartDatabase,
        KillWhileDatabaseIsDown(All),
        Database(Cut, One),
        Database(Stalled, One),
    ];

    fn targets(self) -> Targets {
        match self {
            RestartApiServer | RestartDatabase => All,
            Kill(targets) | KillTwice(targets) | KillWhileDatabaseIsDown(targets) => targets,
            CompactWhileCut(targets) | CompactWhileKilled(targets) => targets,
            Upstream(_, targets) | Subscribers(_, targets) | Database(_, targets) => targets,
        }
    }

    pub fn compacts(self) -> bool {
        matches!(self, CompactWhileCut(_) | CompactWhileKilled(_))
    }
}

pub struct FaultInjector<'a> {
    world: &'a World,
    rng: fastrand::Rng,
    replicas: Vec<Replica<'a>>,
    database: Option<Postgres>,
    /// The replicas that the current fault is aimed at.
    targets: Vec<usize>,
    outage_began: Option<Timestamp>,
    /// Every change up to this version is known to be stored.
    stored_version: u64,
    /// And so is every change before this time.
    stored_time: Timestamp,
    /// What the current fault has made the API server forget.
    lost_history: Option<(Versions, Fault)>,
}

impl<'a> FaultInjector<'a> {
    pub async fn new(world: &'a World, database: Option<Postgres>, rng: fastrand::Rng) -> Self {
        let count = world.servers.lock().len();
        let mut replicas = Vec::new();
        for index in 0..count {
            replicas.push_mut(Replica::new(world, index, database.as_ref()).await).start().await;
        }
        Self {
            world,
            rng,
            replicas,
            database,
            targets: Vec::new(),
            outage_began: None,
            stored_version: 0,
            stored_time: Timestamp::MIN,
            lost_history: None,
        }
    }

    pub async fn begin(&mut self, fault: Fault) {
        self.targets = match fault.targets() {
            One => vec![self.rng.usize(..self.replicas.len())],
            All => self.everyone(),
        };
        // So that it falls among the workload's requests.
        sleep(Duration::from_millis(self.rng.u64(..100))).await;
        let (is_stale, lacks_store) = (|it: &Heartbeat| !it.live, |it: &Heartbeat| it.store_down_since.is_some());
        match fault {
            Kill(_) | KillTwice(_) | CompactWhileKilled(_) => self.kill().await,
            Upstream(link, _) => {
                self.set(|replica| &replica.upstream, link);
                self.await_admission(is_stale).await;
            }
            CompactWhileCut(_) => {
                self.set(|replica| &replica.upstream, Cut);
                self.await_admission(is_stale).await;
            }
            Subscribers(link, _) => self.set(Replica::downstream, link),
            RestartApiServer => {
                self.stop_api_server().await;
                self.await_admission(is_stale).await;
                self.end_outage();
                self.start_api_server(fault).await;
            }
            RestartDatabase | KillWhileDatabaseIsDown(_) => {
                self.database.as_ref().unwrap().crash().await;
                self.await_admission(lacks_store).await;
            }
            Database(link, _) => {
                self.set(Replica::database, link);
                self.await_admission(lacks_store).await;
            }
        }
    }

    /// Before history is lost, finds out how far a replica that the fault spares has got.
    pub async fn note_progress(&mut self, fault: Fault) {
        let spared = Vec::from_iter(self.everyone().into_iter().filter(|replica| !self.targets.contains(replica)));
        if fault.compacts() && !spared.is_empty() {
            self.pass_markers(&spared).await;
        }
    }

    pub async fn end(&mut self, fault: Fault) {
        if fault.compacts() {
            self.stop_api_server().await;
            self.world.cluster.control("compact").await;
            self.start_api_server(fault).await;
        }
        match fault {
            Kill(_) | CompactWhileKilled(_) => self.start().await,
            KillTwice(_) => {
                self.start().await;
                sleep(Duration::from_millis(self.rng.u64(..1500))).await;
                self.kill().await;
                self.start().await;
            }
            Upstream(..) | CompactWhileCut(_) => {
                self.end_outage();
                self.mend(|replica| &replica.upstream).await;
            }
            Subscribers(..) => self.set(Replica::downstream, Open),
            RestartApiServer => {}
            RestartDatabase => {
                self.end_store_outage();
                self.database.as_ref().unwrap().resume().await;
            }
            KillWhileDatabaseIsDown(_) => {
                self.kill().await;
                self.end_store_outage();
                self.start().await;
                self.database.as_ref().unwrap().resume().await;
            }
            Database(..) => {
                self.end_store_outage();
                self.mend(Replica::database).await;
            }
        }
    }

    /// Waits until every replica has caught up, and says that all is well.
    pub async fn settle(&mut self) {
        let everyone = self.everyone();
        let is_live = |beat: &Heartbeat| beat.live;
        within("a live heartbeat", self.heartbeats(&everyone, is_live)).await;
        if let Some((versions, cause)) = self.lost_history.take() {
            let blackout = Blackout { versions, span: self.stored_time..Timestamp::now(), cause: format!("{cause:?}") };
            self.world.update_records(|record| record.blackouts.push(blackout.clone()));
        }
        self.pass_markers(&everyone).await;
    }

    /// Takes each replica's report. Then kills them all, and records what a new one serves.
    pub async fn read_store(&mut self) {
        for (index, replica) in self.replicas.iter().enumerate() {
            self.world.take_reports(&format!("replica {index}"), replica.server()).await;
        }
        self.targets = self.everyone();
        self.kill().await;
        let server = self.replicas[0].start().await;
        for ledger in self.world.ledgers() {
            let stored = within("a snapshot", calls::verdicts(ledger.kind, server.client().await)).await;
            ledger.record.lock().stored = stored;
        }
        self.world.take_reports("a new replica", server).await;
    }

    fn everyone(&self) -> Vec<usize> {
        (0..self.replicas.len()).collect()
    }

    async fn pass_markers(&mut self, replicas: &[usize]) {
        let began = Timestamp::now();
        let markers = workload::markers(self.world).await;
        for (ledger, marker) in self.world.ledgers().into_iter().zip(&markers) {
            let has_passed = || replicas.iter().all(|witness| ledger.has_verdict(*witness, uid(marker)));
            eventually("the marker's verdict", async || has_passed().then_some(())).await;
        }
        self.stored_version = markers.iter().map(version).min().unwrap();
        self.stored_time = began;
    }

    /// The controllers restart with the API server. Otherwise they would back off for up to a minute.
    async fn stop_api_server(&self) {
        self.world.cluster.control("stop-controllers").await;
        self.world.cluster.control("stop-apiserver").await;
    }

    /// An API server that restarts can't replay what came before, compacted or not.
    async fn start_api_server(&mut self, cause: Fault) {
        let cluster = &self.world.cluster;
        cluster.control("start-apiserver").await;
        let of_pods = cluster.oldest_version("/api/v1/pods").await;
        let of_jobs = cluster.oldest_version("/apis/batch/v1/jobs").await;
        self.lost_history = Some((self.stored_version + 1..=of_pods.max(of_jobs), cause));
        cluster.control("start-controllers").await;
    }

    async fn start(&mut self) {
        for target in &self.targets {
            self.replicas[*target].start().await;
        }
    }

    async fn kill(&mut self) {
        for target in &self.targets {
            self.replicas[*target].kill().await;
        }
    }

    fn set(&self, proxy: for<'r> fn(&'r Replica<'a>) -> &'r Proxy, link: Link) {
        self.targets.iter().for_each(|target| proxy(&self.replicas[*target]).set(link));
    }

    async fn mend(&self, proxy: for<'r> fn(&'r Replica<'a>) -> &'r Proxy) {
        // A request on a pooled connection that is still stalled would take a minute to time out.
        self.set(proxy, Cut);
        for target in &self.targets {
            proxy(&self.replicas[*target]).until_all_closed().await;
        }
        self.set(proxy, Open);
    }

    /// Keeps the outage up until its targets admit it. If one never does, the checker says so.
    async fn await_admission(&mut self, admits: fn(&Heartbeat) -> bool) {
        self.outage_began = Some(Timestamp::now());
        let _ = timeout(PATIENCE, self.heartbeats(&self.targets, admits)).await;
    }

    fn end_outage(&mut self) {
        let outage = self.outage();
        self.world.update_records(|record| record.outages.push(outage.clone()));
    }

    fn end_store_outage(&mut self) {
        let outage = self.outage();
        self.world.update_records(|record| record.store_outages.push(outage.clone()));
    }

    fn outage(&mut self) -> Outage {
        Outage { replicas: self.targets.clone(), span: self.outage_began.take().unwrap()..Timestamp::now() }
    }

    /// Waits until the witnesses of these replicas, on both streams, get such a heartbeat.
    async fn heartbeats(&self, replicas: &[usize], is_it: fn(&Heartbeat) -> bool) {
        let since = Timestamp::now();
        let has_come = |witness: &usize| {
            self.world.ledgers().iter().all(|ledger| {
                let record = ledger.record.lock();
                let last = record.histories[*witness].heartbeats().next_back();
                last.is_some_and(|(time, beat)| time > since && is_it(beat))
            })
        };
        while !replicas.iter().all(has_come) {
            sleep(Duration::from_millis(50)).await;
        }
    }
}
