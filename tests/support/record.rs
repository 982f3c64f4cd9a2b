//! What a fault run did, and what its subscribers saw. All times are from one machine's clock.
//!
//! A run has one record for tasks and one for Jobs. A `Job` has a `Task`'s field numbers, and is recorded as one.

use std::{
    collections::BTreeMap,
    fs::File,
    io::{BufWriter, Write},
    ops::{Range, RangeInclusive},
    path::Path,
};

use jiff::Timestamp;
use podherd::api::{Gap, Heartbeat, Task, TaskState, watch_task_states_response::Event};
use serde::{Deserialize, Serialize};

/// A span of etcd's revisions.
pub type Versions = RangeInclusive<u64>;

#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub replicas: usize,
    /// By then every replica was watching.
    pub began: Timestamp,
    /// By UID.
    pub lives: BTreeMap<String, Life>,
    /// When replicas could certainly not reach the API server.
    pub outages: Vec<Outage>,
    /// When replicas could certainly not reach the database.
    pub store_outages: Vec<Outage>,
    pub blackouts: Vec<Blackout>,
    pub histories: Vec<History>,
    /// The verdicts that a new podherd served from the store, after all others were killed. By UID.
    pub stored: BTreeMap<String, Verdict>,
    pub reports: Vec<Report>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Outage {
    pub replicas: Vec<usize>,
    pub span: Range<Timestamp>,
}

/// The changes that no replica is known to have stored, and that the API server can no longer replay.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Blackout {
    pub versions: Versions,
    /// From before the last change that is known to be stored, until every replica had caught up again.
    pub span: Range<Timestamp>,
    /// The fault that made it.
    pub cause: String,
}

/// The truth about one pod or Job.
#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub struct Life {
    /// Also its task's key.
    pub name: String,
    /// By then it existed.
    pub created: Timestamp,
    /// Until then, nothing had happened that could end it.
    pub undisturbed_until: Option<Timestamp>,
    /// The write that ended it came within this time.
    pub ended: Option<Range<Timestamp>>,
    /// Set if its work ran to the end. That was not known to the cluster before this time.
    pub work_done: Option<Timestamp>,
    /// As `ending_of` gives it.
    pub ending: String,
    pub leaves_selector: bool,
    /// For each write that showed its exit before its deletion began, the versions that it is one of.
    pub exits: Vec<Versions>,
    /// The write that removed it is one of these.
    pub removal: Option<Versions>,
    /// The UIDs of the pods that decide a Job.
    pub deciding_pods: Vec<String>,
    /// One of them did not get its true verdict. The record of the tasks has to have an excuse for that.
    pub has_misjudged_pod: bool,
}

/// What a podherd answered, after the last ending, about all that had ended.
#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub author: String,
    /// By UID.
    pub verdicts: BTreeMap<String, Verdict>,
    pub gaps: Vec<NamedGap>,
    /// Only tasks have one.
    pub summary: Option<Summary>,
}

#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// By the state's label.
    pub counts: BTreeMap<String, usize>,
    pub gaps: Vec<NamedGap>,
}

/// One of an answer's `gaps`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct NamedGap {
    pub span: Range<Timestamp>,
    pub cause: String,
}

impl From<Gap> for NamedGap {
    fn from(gap: Gap) -> Self {
        let time = |time: Option<_>| time.and_then(podherd::api::from_timestamp).expect("the question has both ends");
        Self { span: time(gap.start)..time(gap.end), cause: gap.cause }
    }
}

/// One subscriber's view, over all its calls.
#[derive(Clone, Default, Debug, PartialEq, Serialize, Deserialize)]
pub struct History {
    pub name: String,
    pub has_selector: bool,
    /// It stays with this replica and reads each message at once, so its times are that replica's.
    pub witness_of: Option<usize>,
    pub entries: Vec<(Timestamp, Entry)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Entry {
    /// A call, with the last token if there is one. Each podherd process is an incarnation.
    Called {
        replica: usize,
        incarnation: usize,
        expected_keys: Vec<String>,
    },
    Event(#[serde(with = "event_json")] Event),
    /// What `GetTask` or `GetJob` said of an unfinished task that a snapshot lacked.
    Found(#[serde(with = "proto_json")] Task),
    NotFound(String),
}

/// A task with only the fields that never change once it has ended.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Verdict(#[serde(with = "proto_json")] pub Task);

pub fn verdict_of(task: &Task) -> Verdict {
    let Task { state, fault, retryable, exit_code, started, .. } = *task;
    let (reason, message, history) = (task.reason.clone(), task.message.clone(), task.history.clone());
    Verdict(Task { state, reason, message, fault, retryable, exit_code, started, history, ..Task::default() })
}

impl std::fmt::Display for Verdict {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&serde_json::to_string(self).unwrap())
    }
}

/// Such as `KILLED (Deleted)`.
pub fn ending_of(state: TaskState, reason: &str) -> String {
    format!("{} ({reason})", state.label())
}

impl Record {
    pub fn save(&self, path: &Path) {
        let mut file = BufWriter::new(File::create(path).unwrap());
        serde_json::to_writer(&mut file, self).unwrap();
        file.flush().unwrap();
    }

    pub fn load(path: &Path) -> Self {
        serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
    }

    pub fn life(&self, uid: &str) -> Result<&Life, String> {
        self.lives.get(uid).ok_or_else(|| format!("there never was a pod or Job with the UID {uid}"))
    }

    /// Marks each Job that has a deciding pod whose true verdict is not in the store.
    pub fn note_misjudged_pods(&mut self, tasks: &Self) {
        let stored = |uid: &String| tasks.stored.get(uid).map(|Verdict(task)| ending_of(task.state(), &task.reason));
        let is_misjudged = |uid: &String| stored(uid).as_ref() != Some(&tasks.lives[uid].ending);
        for life in self.lives.values_mut() {
            life.has_misjudged_pod = life.deciding_pods.iter().any(is_misjudged);
        }
    }

    pub fn lives_named(&self, name: &str) -> impl Iterator<Item = &Life> {
        self.lives.values().filter(move |life| life.name == name)
    }

    /// The one excuse for not knowing an ending.
    pub fn vanished_in_blackout(&self, life: &Life) -> bool {
        self.blackout_with_removal(life).is_some()
    }

    /// The one excuse for not knowing that a pod's exit came before its deletion.
    pub fn exited_in_blackout(&self, life: &Life) -> bool {
        self.blackout_with_exit(life).is_some()
    }

    /// Whether any of `span` is between the start of a store's outage and the replica's word that it is over.
    pub fn was_without_store(&self, replica: usize, span: Range<Timestamp>) -> bool {
        let witness = self.histories.iter().find(|history| history.witness_of == Some(replica));
        let mut outages = self.store_outages.iter().filter(|outage| outage.replicas.contains(&replica));
        outages.any(|outage| {
            let mut beats = witness.into_iter().flat_map(History::heartbeats);
            let recovery = beats.find(|(time, beat)| *time > outage.span.end && beat.live);
            outage.span.start < span.end && recovery.is_none_or(|(time, _)| span.start < time)
        })
    }

    pub fn blackout_with_removal(&self, life: &Life) -> Option<&Blackout> {
        self.blackout_around(life.removal.as_ref()?)
    }

    /// `None` if any write that showed the exit by itself is outside the blackouts.
    pub fn blackout_with_exit(&self, life: &Life) -> Option<&Blackout> {
        life.exits.iter().map(|write| self.blackout_around(write)).reduce(Option::and)?
    }

    fn blackout_around(&self, write: &Versions) -> Option<&Blackout> {
        self.blackouts.iter().find(|it| it.versions.start() <= write.end() && write.start() <= it.versions.end())
    }
}

impl History {
    pub fn tasks(&self) -> impl Iterator<Item = (Timestamp, &Task)> {
        self.tasks_by_replica().map(|(_, time, task)| (time, task))
    }

    /// Each task with the replica that sent it.
    pub fn tasks_by_replica(&self) -> impl Iterator<Item = (usize, Timestamp, &Task)> {
        let mut speaker = 0;
        self.entries.iter().filter_map(move |(time, entry)| match entry {
            Entry::Event(Event::Task(task)) | Entry::Found(task) => Some((speaker, *time, task)),
            Entry::Called { replica, .. } => {
                speaker = *replica;
                None
            }
            _ => None,
        })
    }

    pub fn heartbeats(&self) -> impl DoubleEndedIterator<Item = (Timestamp, &Heartbeat)> {
        self.entries.iter().filter_map(|(time, entry)| match entry {
            Entry::Event(Event::Heartbeat(beat)) => Some((*time, beat)),
            _ => None,
        })
    }
}

/// Messages are saved as proto3 JSON, so that jq can search a record.
mod proto_json {
    use std::sync::LazyLock;

    use prost::Name;
    use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor};
    use serde::{Deserializer, Serialize, Serializer};

    fn descriptor<M: Name>() -> MessageDescriptor {
        static POOL: LazyLock<DescriptorPool> =
            LazyLock::new(|| DescriptorPool::decode(podherd::api::DESCRIPTORS).unwrap());
        POOL.get_message_by_name(&M::full_name()).unwrap()
    }

    pub fn serialize<M: Name, S: Serializer>(message: &M, serializer: S) -> Result<S::Ok, S::Error> {
        DynamicMessage::decode(descriptor::<M>(), &*message.encode_to_vec()).unwrap().serialize(serializer)
    }

    pub fn deserialize<'de, M: Name + Default, D: Deserializer<'de>>(deserializer: D) -> Result<M, D::Error> {
        Ok(DynamicMessage::deserialize(descriptor::<M>(), deserializer)?.transcode_to().unwrap())
    }
}

mod event_json {
    use podherd::api::{WatchTaskStatesResponse, watch_task_states_response::Event};
    use serde::{Deserializer, Serializer};

    pub fn serialize<S: Serializer>(event: &Event, serializer: S) -> Result<S::Ok, S::Error> {
        let message = WatchTaskStatesResponse { event: Some(event.clone()), ..Default::default() };
        super::proto_json::serialize(&message, serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Event, D::Error> {
        let message: WatchTaskStatesResponse = super::proto_json::deserialize(deserializer)?;
        Ok(message.event.unwrap())
    }
}
