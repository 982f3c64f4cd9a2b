//! The six promises of docs/watch.md, each checked against what subscribers recorded and what really happened.

use std::collections::{BTreeMap, HashMap, HashSet};

use jiff::Timestamp;
use podherd::api::{self, Task, TaskState, watch_task_states_response::Event};

use super::record::{Entry, History, Life, Record};

pub type Checked = Result<(), String>;
pub type Checker = fn(&Record) -> Checked;

pub const PROMISES: [(&str, Checker); 6] = [
    ("complete", complete),
    ("ordered", ordered),
    ("closed", closed),
    ("resumable", resumable),
    ("honest", honest),
    ("reconciling", reconciling),
];

macro_rules! require {
    ($holds:expr, $($breach:tt)*) => {
        if !$holds {
            return Err(format!($($breach)*));
        }
    };
}

/// A snapshot has each task that anyone saw before it, and in the end everyone has seen each pod.
pub fn complete(record: &Record) -> Checked {
    // When each task was first shown, and when podherd could no longer have forgotten it.
    let mut known_since = HashMap::<&str, Timestamp>::new();
    for (time, task) in record.histories.iter().flat_map(History::tasks) {
        if task.state().is_terminal() || !record.vanished_in_gap(record.life(&task.uid)?) {
            known_since.entry(&task.uid).and_modify(|since| *since = time.min(*since)).or_insert(time);
        }
    }
    require!(!known_since.is_empty(), "no task was shown");
    for history @ History { name, .. } in &record.histories {
        let covered = || record.lives.iter().filter(|(_, life)| !(history.has_selector && life.leaves_selector));
        let (mut called, mut snapshot, mut snapshots) = (Timestamp::MIN, Some(HashSet::new()), 0);
        for (time, entry) in &history.entries {
            match entry {
                Entry::Called { .. } => called = *time,
                Entry::Event(Event::Reset(_)) => snapshot = Some(HashSet::new()),
                Entry::Event(Event::Task(task)) => snapshot.iter_mut().for_each(|uids| _ = uids.insert(&task.uid)),
                Entry::Event(Event::Synced(_)) => {
                    let Some(uids) = snapshot.take() else { continue };
                    for (uid, life) in covered() {
                        let was_known = known_since.get(&**uid).is_some_and(|since| *since < called);
                        require!(!was_known || uids.contains(uid), "{name}'s snapshot at {time} lacks {}", life.name);
                    }
                    snapshots += 1;
                }
                _ => {}
            }
        }
        require!(snapshots > 0, "{name} never synced");
        let seen: HashSet<_> = history.tasks().map(|(_, task)| &task.uid).collect();
        for (uid, life) in covered() {
            require!(seen.contains(uid) || record.vanished_in_gap(life), "{name} never saw {}", life.name);
        }
    }
    Ok(())
}

/// No state moves backward for any subscriber, and each task has one verdict for all of them.
pub fn ordered(record: &Record) -> Checked {
    fn verdict(task: &Task) -> impl PartialEq + std::fmt::Debug {
        let Task { reason, message, fault, retryable, exit_code, started, history, .. } = task;
        (task.state(), reason, message, fault, retryable, exit_code, started, history)
    }
    let mut verdicts = HashMap::new();
    for history @ History { name, .. } in &record.histories {
        let mut states = HashMap::new();
        for (_, task) in history.tasks() {
            let (pod, state) = (&task.pod_name, task.state());
            let before = states.insert(&task.uid, state).unwrap_or_default();
            require!(before <= state, "{name} saw {pod} go from {before:?} back to {state:?}");
            if state.is_terminal() {
                let (first, this) = (verdict(verdicts.entry(&task.uid).or_insert(task)), verdict(task));
                require!(first == this, "{pod} has two verdicts: {first:?} and {this:?}");
            }
        }
    }
    require!(!verdicts.is_empty(), "no verdict was shown");
    Ok(())
}

/// Each task that a subscriber was shown ends for it as it really did, or has really left its selector.
pub fn closed(record: &Record) -> Checked {
    let mut closings = 0;
    for history @ History { name, .. } in &record.histories {
        let mut open = BTreeMap::new();
        for (_, entry) in &history.entries {
            let (uid, task) = match entry {
                Entry::Event(Event::Task(task)) | Entry::Found(task) if task.state().is_terminal() => {
                    (&task.uid, Some(task))
                }
                Entry::Event(Event::Task(task)) => {
                    open.insert(&task.uid, &task.pod_name);
                    continue;
                }
                Entry::Event(Event::Removed(api::Removed { uid, .. })) | Entry::Found(Task { uid, .. }) => (uid, None),
                Entry::NotFound(uid) => (uid, None),
                _ => continue,
            };
            let life @ Life { name: pod, ending, .. } = record.life(uid)?;
            match (entry, task.map(|task| (task.state(), &*task.reason))) {
                // `honest` decides whether it may be lost.
                (Entry::NotFound(_), _) | (_, Some((TaskState::Lost, _))) => {}
                // docs/verdicts.md: an exit and a deletion that first show together err towards KILLED.
                (_, Some((TaskState::Killed, "Deleted")))
                    if ending.0 < TaskState::Killed && record.vanished_in_gap(life) => {}
                (_, Some(verdict)) => require!(verdict == *ending, "{name} saw {pod} end {verdict:?}, not {ending:?}"),
                (_, None) => require!(history.has_selector && life.leaves_selector, "{name} was rid of {pod} unended"),
            }
            closings += usize::from(open.remove(uid).is_some());
        }
        require!(open.is_empty(), "{name} never saw the end of {:?}", open.values());
    }
    require!(closings > 0, "no task was followed to its end");
    Ok(())
}

/// Between resets no version of a task is skipped or repeated, and no token outlives its podherd.
pub fn resumable(record: &Record) -> Checked {
    // Each state that is not inferred was a version of its own.
    let versions = |task: &Task| task.history.iter().filter(|transition| !transition.inferred).count();
    let mut resumptions = 0;
    for History { name, entries, .. } in &record.histories {
        let (mut latest, mut is_past_snapshot) = (HashMap::<&str, &Task>::new(), false);
        let (mut speaker, mut issuer) = (0, None);
        for (_, entry) in entries {
            match entry {
                Entry::Called { incarnation, .. } => speaker = *incarnation,
                Entry::Event(Event::Reset(_)) => (latest, is_past_snapshot, issuer) = (HashMap::new(), false, None),
                Entry::Event(event @ (Event::Task(_) | Event::Synced(_))) => {
                    require!(*issuer.get_or_insert(speaker) == speaker, "{name} resumed across a restart");
                    let Event::Task(task) = event else {
                        resumptions += usize::from(std::mem::replace(&mut is_past_snapshot, true));
                        continue;
                    };
                    let (pod, before) = (&task.pod_name, latest.insert(&task.uid, task));
                    require!(before != Some(task), "{name} was sent one version of {pod} twice");
                    let is_next = versions(task) <= before.map_or(0, versions) + 1;
                    require!(is_next || before.is_none() && !is_past_snapshot, "{name} missed a version of {pod}");
                }
                _ => {}
            }
        }
    }
    require!(resumptions > 0, "no stream was resumed");
    Ok(())
}

/// Heartbeats admit each outage. A task is lost only with its history, and never during an outage.
pub fn honest(record: &Record) -> Checked {
    let mut admissions = 0;
    for history @ History { name, .. } in &record.histories {
        for (time, beat) in history.heartbeats() {
            require!(beat.live == beat.stale_since.is_none(), "{name} got {beat:?} at {time}");
        }
        for outage in record.outages.iter().filter(|_| history.is_prompt) {
            let last = history.heartbeats().filter(|(time, _)| outage.contains(time)).last();
            require!(last.is_some_and(|(_, beat)| !beat.live), "{name} was not told of the outage {outage:?}");
            admissions += 1;
        }
        for (_, entry) in &history.entries {
            let (uid, declared) = match entry {
                Entry::Event(Event::Task(task)) | Entry::Found(task) if task.state() == TaskState::Lost => {
                    (&task.uid, task.history.last().and_then(|last| api::from_timestamp(last.time?)))
                }
                Entry::NotFound(uid) => (uid, None),
                _ => continue,
            };
            let life @ Life { name: pod, .. } = record.life(uid)?;
            require!(record.vanished_in_gap(life), "{pod} was lost to {name}, though the API server had its history");
            let outage = record.outages.iter().find(|outage| declared.is_some_and(|time| outage.contains(&time)));
            require!(outage.is_none(), "{pod} was declared lost during the outage {outage:?}");
        }
    }
    require!(admissions > 0, "no outage was watched");
    Ok(())
}

/// An expected key that never had a pod is reported. One whose pod podherd could know of is not.
pub fn reconciling(record: &Record) -> Checked {
    let mut ghosts = 0;
    for History { name, entries, .. } in &record.histories {
        let (mut called, mut unreported, mut reported) = (Timestamp::MIN, HashSet::new(), HashSet::new());
        for (time, entry) in entries {
            match entry {
                Entry::Called { expected_keys, .. } => (called, unreported) = (*time, expected_keys.iter().collect()),
                Entry::Event(Event::Missing(api::Missing { key })) => {
                    require!(unreported.remove(key), "{name} was told of {key} unasked, or twice");
                    let is_knowable = |life: &Life| life.created < called && !record.vanished_in_gap(life);
                    require!(!record.lives_named(key).any(is_knowable), "{name} was told that {key} is missing");
                    reported.insert(key);
                }
                _ => {}
            }
        }
        // Earlier calls may have ended before their grace period did.
        let is_ghost = |key: &&String| record.lives_named(key).next().is_none();
        let overlooked = unreported.into_iter().filter(is_ghost).find(|key| !reported.contains(key));
        require!(overlooked.is_none(), "{name} was never told that {overlooked:?} is missing");
        ghosts += reported.into_iter().filter(is_ghost).count();
    }
    require!(ghosts > 0, "no key was missing");
    Ok(())
}
