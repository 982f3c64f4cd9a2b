//! A client that does as docs/watch.md says, and records all that it is told.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use podherd::api::{GetTaskRequest, WatchTaskStatesRequest, watch_task_states_response::Event};
use tokio::time::timeout;
use tonic::{Code, transport::Channel};

use super::{World, workload::SELECTOR};
use crate::support::{
    Client,
    record::{Entry, History},
};

/// An expected key that never has a pod.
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
    Sleepy,
    /// Connects through a proxy that the run cuts and stalls.
    Remote,
}

/// The first is the run's own witness.
pub const SUBSCRIBERS: [(&str, &[Habit]); 5] = [
    ("the witness", &[Habit::Prompt]),
    ("the restless one", &[Habit::Restless]),
    ("the sleepy one", &[Habit::Sleepy]),
    ("the remote one", &[Habit::Remote]),
    ("the selective one", &[Habit::Selective, Habit::Remote, Habit::Sleepy]),
];

pub struct Subscriber<'a> {
    world: &'a World,
    index: usize,
    habits: &'static [Habit],
    token: String,
    /// The pod names of unfinished tasks, by UID.
    unfinished: HashMap<String, String>,
    /// Those of them that the snapshot since the last reset has not had.
    lacking: HashMap<String, String>,
    has_seen_ghost: bool,
}

impl<'a> Subscriber<'a> {
    pub fn new(world: &'a World, name: &'static str, habits: &'static [Habit]) -> Self {
        let (has_selector, is_prompt) = (habits.contains(&Habit::Selective), habits.contains(&Habit::Prompt));
        let histories = &mut world.record.lock().histories;
        histories.push(History { name, has_selector, is_prompt, entries: Vec::new() });
        let (token, unfinished, lacking) = Default::default();
        Self { world, index: histories.len() - 1, habits, token, unfinished, lacking, has_seen_ghost: false }
    }

    /// Returns once it has caught up with the run's last pod.
    pub async fn run(mut self) {
        while self.call().await.is_none() {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
    }

    /// `None` where the call broke off.
    async fn call(&mut self) -> Option<()> {
        let has = |habit| self.habits.contains(&habit);
        let (is_sleepy, mut tasks_left) = (has(Habit::Sleepy), if has(Habit::Restless) { 7 } else { usize::MAX });
        let patience = if has(Habit::Prompt) { Duration::MAX } else { HEARTBEATS_MISSED };
        let recent_keys = Vec::from_iter(self.world.recent_keys.lock().iter().rev().take(20).cloned());
        let request = WatchTaskStatesRequest {
            label_selector: if has(Habit::Selective) { SELECTOR } else { "" }.into(),
            expected_keys: [recent_keys, vec![GHOST.into()]].concat(),
            resume_token: self.token.clone(),
            ..Default::default()
        };
        let server = self.world.server.lock().clone();
        self.note(Entry::Called { incarnation: server.number, expected_keys: request.expected_keys.clone() });
        let address = if has(Habit::Remote) { &server.proxied } else { &server.direct };
        // With a small window, a sleeper holds up podherd's sending and not just its own.
        let endpoint = Channel::from_shared(format!("http://{address}")).unwrap().initial_stream_window_size(16 << 10);
        let mut client = Client::new(endpoint.connect_lazy());
        let mut stream = timeout(patience, client.watch_task_states(request)).await.ok()?.ok()?.into_inner();

        let mut is_synced = false;
        while tasks_left > 0 {
            if is_sleepy {
                self.world.is_night.subscribe().wait_for(|is_night| !is_night).await.unwrap();
            }
            let message = timeout(patience, stream.message()).await.ok()?.ok()??;
            let event = message.event.unwrap();
            self.token = message.resume_token;
            self.handle(&event);
            self.note(Entry::Event(event.clone()));
            match event {
                Event::Task(_) => tasks_left -= usize::from(is_synced),
                Event::Reset(_) => is_synced = false,
                Event::Synced(_) => {
                    timeout(patience, self.look_up_lacking(&mut client)).await.ok()??;
                    is_synced = true;
                }
                Event::Heartbeat(_) if is_synced && self.has_seen_all() => return Some(()),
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
        }
    }

    async fn look_up_lacking(&mut self, client: &mut Client) -> Option<()> {
        for (uid, pod_name) in self.lacking.clone() {
            let request =
                GetTaskRequest { uid: uid.clone(), namespace: "default".into(), pod_name, ..Default::default() };
            match client.get_task(request).await {
                Ok(found) => self.note(Entry::Found(found.into_inner().task.unwrap())),
                Err(status) if status.code() == Code::NotFound => self.note(Entry::NotFound(uid.clone())),
                Err(_) => return None,
            }
            self.close(&uid);
        }
        Some(())
    }

    fn close(&mut self, uid: &str) {
        self.unfinished.remove(uid);
        self.lacking.remove(uid);
    }

    fn has_seen_all(&self) -> bool {
        self.has_seen_ghost && self.world.last_pod.get().is_some_and(|uid| self.world.has_verdict(self.index, uid))
    }

    fn note(&self, entry: Entry) {
        self.world.record.lock().histories[self.index].entries.push((Timestamp::now(), entry));
    }
}
