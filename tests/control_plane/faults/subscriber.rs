//! A client that does as docs/watch.md says, and records all that it is told. It follows either tasks or Jobs.

use std::{collections::HashMap, time::Duration};

use futures::StreamExt;
use podherd::api::{Task, WatchTaskStatesRequest, watch_task_states_response::Event};
use tokio::time::timeout;
use tonic::{Code, transport::Channel};

use super::{
    calls,
    workload::SELECTOR,
    world::{Ledger, World},
};
use crate::support::{
    Client,
    record::{Entry, History},
};

/// An expected key that never has a pod or a Job.
const GHOST: &str = "ghost";
const HEARTBEATS_MISSED: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, PartialEq)]
pub enum Habit {
    /// Reads at once, and never hangs up.
    Prompt,
    /// Has a label selector.
    Selective,
    /// Hangs up after every few tasks.
    Restless,
    /// Stops reading when the run says so.
    Pausing,
    /// Connects through a proxy that the run cuts and stalls.
    Remote,
    /// Moves to the next replica when its call breaks off or its replica is stale.
    FailsOver,
}

/// The first are the run's own witnesses, one for each replica.
pub fn subscribers<'a>(world: &'a World, ledger: &'a Ledger) -> Vec<Subscriber<'a>> {
    use Habit::*;
    let replicas = world.servers.lock().len();
    let new = |name: &str, replica, habits| Subscriber::new(world, ledger, name, replica % replicas, habits);
    let mut all = Vec::from_iter((0..replicas).map(|it| new(&format!("the witness of replica {it}"), it, &[Prompt])));
    all.extend([
        new("the restless one", 0, &[Restless]),
        new("the pausing one", 1, &[Pausing]),
        new("the remote one", 0, &[Remote]),
        new("the selective one", 1, &[Selective, Remote, Pausing]),
    ]);
    if replicas > 1 {
        all.push(new("the one that fails over", 0, &[FailsOver, Remote]));
    }
    all
}

pub struct Subscriber<'a> {
    world: &'a World,
    ledger: &'a Ledger,
    index: usize,
    replica: usize,
    habits: &'static [Habit],
    token: String,
    /// The pod names of unfinished tasks, by UID.
    unfinished: HashMap<String, String>,
    /// Those of them that the snapshot since the last reset has not had.
    lacking: HashMap<String, String>,
    has_seen_ghost: bool,
}

impl<'a> Subscriber<'a> {
    fn new(world: &'a World, ledger: &'a Ledger, name: &str, replica: usize, habits: &'static [Habit]) -> Self {
        let has_selector = habits.contains(&Habit::Selective);
        let witness_of = habits.contains(&Habit::Prompt).then_some(replica);
        let histories = &mut ledger.record.lock().histories;
        histories.push(History { name: name.into(), has_selector, witness_of, entries: Vec::new() });
        let (token, unfinished, lacking) = Default::default();
        Self {
            world,
            ledger,
            index: histories.len() - 1,
            replica,
            habits,
            token,
            unfinished,
            lacking,
            has_seen_ghost: false,
        }
    }

    /// Returns once it has caught up with the run's last marker.
    pub async fn run(mut self) {
        while self.call().await.is_none() {
            if self.habits.contains(&Habit::FailsOver) {
                self.replica = (self.replica + 1) % self.world.servers.lock().len();
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// `None` where the call broke off.
    async fn call(&mut self) -> Option<()> {
        let has = |habit| self.habits.contains(&habit);
        let (pauses, mut tasks_left) = (has(Habit::Pausing), if has(Habit::Restless) { 7 } else { usize::MAX });
        let patience = if has(Habit::Prompt) { Duration::MAX } else { HEARTBEATS_MISSED };
        let recent_keys = Vec::from_iter(self.ledger.recent_keys.lock().iter().rev().take(20).cloned());
        let request = WatchTaskStatesRequest {
            label_selector: if has(Habit::Selective) { SELECTOR } else { "" }.into(),
            expected_keys: [recent_keys, vec![GHOST.into()]].concat(),
            resume_token: self.token.clone(),
            ..Default::default()
        };
        let (fails_over, server) = (has(Habit::FailsOver), self.world.servers.lock()[self.replica].clone());
        let expected_keys = request.expected_keys.clone();
        self.note(Entry::Called { replica: self.replica, incarnation: server.number, expected_keys });
        let address = if has(Habit::Remote) { &server.proxied } else { &server.direct };
        // With a small window, a sleeper holds up podherd's sending and not just its own.
        let endpoint = Channel::from_shared(format!("http://{address}")).unwrap().initial_stream_window_size(16 << 10);
        let mut client = Client::new(endpoint.connect_lazy());
        let mut stream = timeout(patience, calls::watch(self.ledger.kind, client.clone(), request)).await.ok()?.ok()?;

        let mut is_synced = false;
        while tasks_left > 0 {
            if pauses {
                self.world.is_reading_paused.subscribe().wait_for(|is_paused| !is_paused).await.unwrap();
            }
            let message = timeout(patience, stream.next()).await.ok()??.ok()?;
            let event = message.event.unwrap();
            if !message.resume_token.is_empty() {
                self.token = message.resume_token;
            }
            self.handle(&event);
            self.note(Entry::Event(event.clone()));
            match event {
                Event::Task(_) => tasks_left -= usize::from(is_synced),
                Event::Reset(_) => is_synced = false,
                Event::Synced(_) => {
                    timeout(patience, self.look_up_lacking(&mut client)).await.ok()??;
                    is_synced = true;
                }
                Event::Heartbeat(beat) if fails_over && !beat.live => return None,
                Event::Heartbeat(_) if is_synced => {
                    timeout(patience, self.look_up_lacking(&mut client)).await.ok()??;
                    if self.has_seen_all() {
                        return Some(());
                    }
                }
                _ => {}
            }
        }
        None
    }

    fn handle(&mut self, event: &Event) {
        match event {
            Event::Task(task) if task.state().is_terminal() => self.close(&task.uid),
            Event::Task(task) => {
                self.lacking.remove(&task.uid);
                self.unfinished.insert(task.uid.clone(), task.pod_name.clone());
            }
            Event::Removed(removed) => self.close(&removed.uid),
            Event::Reset(_) => self.lacking = self.unfinished.clone(),
            Event::Missing(missing) => self.has_seen_ghost |= missing.key == GHOST,
            Event::Synced(_) | Event::Heartbeat(_) => {}
            Event::Batch(_) => panic!("this subscriber does not ask for batches"),
        }
    }

    async fn look_up_lacking(&mut self, client: &mut Client) -> Option<()> {
        for (uid, pod_name) in self.lacking.clone() {
            let found = match calls::look_up(self.ledger.kind, client, &uid, &pod_name).await {
                Ok(found) => Some(found),
                Err(status) if status.code() == Code::NotFound => None,
                // As while the store is down. The stream goes on, and its next heartbeat brings another try.
                Err(status) if status.code() == Code::Unavailable => return Some(()),
                Err(_) => return None,
            };
            if found.as_ref().is_some_and(|task| !task.state().is_terminal() && self.selects(task)) {
                self.lacking.remove(&uid);
            } else {
                self.close(&uid);
            }
            self.note(found.map_or(Entry::NotFound(uid), Entry::Found));
        }
        Some(())
    }

    fn selects(&self, task: &Task) -> bool {
        !self.habits.contains(&Habit::Selective)
            || task.labels.iter().any(|(key, value)| format!("{key}={value}") == SELECTOR)
    }

    fn close(&mut self, uid: &str) {
        self.unfinished.remove(uid);
        self.lacking.remove(uid);
    }

    fn has_seen_all(&self) -> bool {
        let has_last_marker =
            || self.ledger.last_marker.get().is_some_and(|uid| self.ledger.has_verdict(self.index, uid));
        self.has_seen_ghost && self.unfinished.is_empty() && has_last_marker()
    }

    fn note(&self, entry: Entry) {
        self.ledger.note(self.index, entry);
    }
}
