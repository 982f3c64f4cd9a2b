//! What a fault run did, and what its subscribers saw. All times are from one machine's clock.

use std::{collections::BTreeMap, ops::Range};

use jiff::Timestamp;
use podherd::api::{Heartbeat, Task, TaskState, watch_task_states_response::Event};

#[derive(Clone, Default)]
pub struct Record {
    /// By UID.
    pub lives: BTreeMap<String, Life>,
    /// When podherd could certainly not reach the API server.
    pub outages: Vec<Range<Timestamp>>,
    /// When the API server may have dropped changes that podherd had not stored.
    pub gaps: Vec<Range<Timestamp>>,
    pub histories: Vec<History>,
}

/// The truth about one pod.
#[derive(Clone)]
pub struct Life {
    /// Also its task's key.
    pub name: String,
    /// By then it existed.
    pub created: Timestamp,
    pub ending: (TaskState, &'static str),
    pub leaves_selector: bool,
    /// From the first request to delete it until the last was answered.
    pub deletion: Option<Range<Timestamp>>,
}

/// One subscriber's view, over all its calls.
#[derive(Clone, Default)]
pub struct History {
    pub name: &'static str,
    pub has_selector: bool,
    /// It reads each message at once, so its times are podherd's.
    pub is_prompt: bool,
    pub entries: Vec<(Timestamp, Entry)>,
}

#[derive(Clone)]
pub enum Entry {
    /// A call, with the last token if there is one. Each podherd process is an incarnation.
    Called {
        incarnation: usize,
        expected_keys: Vec<String>,
    },
    Event(Event),
    /// What `GetTask` said of an unfinished task that a snapshot lacked.
    Found(Task),
    NotFound(String),
}

impl Record {
    pub fn life(&self, uid: &str) -> Result<&Life, String> {
        self.lives.get(uid).ok_or_else(|| format!("there never was a pod with the UID {uid}"))
    }

    pub fn lives_named(&self, name: &str) -> impl Iterator<Item = &Life> {
        self.lives.values().filter(move |life| life.name == name)
    }

    /// The one excuse for not knowing a pod's ending.
    pub fn vanished_in_gap(&self, life: &Life) -> bool {
        let Some(deletion) = &life.deletion else { return false };
        self.gaps.iter().any(|gap| gap.start < deletion.end && deletion.start < gap.end)
    }
}

impl History {
    pub fn tasks(&self) -> impl Iterator<Item = (Timestamp, &Task)> {
        self.entries.iter().filter_map(|(time, entry)| match entry {
            Entry::Event(Event::Task(task)) | Entry::Found(task) => Some((*time, task)),
            _ => None,
        })
    }

    pub fn heartbeats(&self) -> impl Iterator<Item = (Timestamp, &Heartbeat)> {
        self.entries.iter().filter_map(|(time, entry)| match entry {
            Entry::Event(Event::Heartbeat(beat)) => Some((*time, beat)),
            _ => None,
        })
    }
}
