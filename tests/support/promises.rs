//! The eight promises of docs/watch.md, each checked against what subscribers recorded and what really happened.
//! They hold for Jobs as they do for tasks.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    ops::Range,
};

use jiff::Timestamp;
use podherd::api::{self, Task, TaskState, watch_task_states_response::Event};

use super::{
    record::{Entry, History, Life, Outage, Record, Verdict, ending_of, verdict_of},
    reports::OF_REPORTS,
};

pub type Checked = Result<(), String>;
pub type Checker = fn(&Record) -> Checked;

pub const PROMISES: [(&str, Checker); 8] = [
    ("complete", complete),
    ("ordered", ordered),
    ("closed", closed),
    ("resumable", resumable),
    ("honest", honest),
    ("reconciling", reconciling),
    ("agreed", agreed),
    ("earned", earned),
];

/// Each promise that the record breaks, with its first breach.
pub fn breaches(record: &Record) -> Vec<String> {
    let checkers = PROMISES.iter().chain(&OF_REPORTS);
    checkers.filter_map(|(promise, check)| Some(format!("{promise}: {}", check(record).err()?))).collect()
}

macro_rules! require {
    ($holds:expr, $($breach:tt)*) => {
        if !$holds {
            return Err(format!($($breach)*));
        }
    };
}
pub(super) use require;

/// A snapshot has each task that its replica showed anyone before it, and in the end everyone has seen each pod.
pub fn complete(record: &Record) -> Checked {
    // When each replica first showed each task that it could not have forgotten since.
    let mut known_since = HashMap::<(usize, &str), Timestamp>::new();
    for (replica, time, task) in record.histories.iter().flat_map(History::tasks_by_replica) {
        if task.state().is_terminal() || !record.vanished_in_blackout(record.life(&task.uid)?) {
            known_since.entry((replica, &task.uid)).and_modify(|since| *since = time.min(*since)).or_insert(time);
        }
    }
    require!(!known_since.is_empty(), "no task was shown");
    for history @ History { name, .. } in &record.histories {
        let covered = || record.lives.iter().filter(|(_, life)| !(history.has_selector && life.leaves_selector));
        let (mut called, mut snapshot, mut snapshots) = (Timestamp::MIN, Some(HashSet::new()), 0);
        let mut speaker = 0;
        for (time, entry) in &history.entries {
            match entry {
                Entry::Called { replica, .. } => (speaker, called) = (*replica, *time),
                Entry::Event(Event::Reset(_)) => snapshot = Some(HashSet::new()),
                Entry::Event(Event::Task(task)) => snapshot.iter_mut().for_each(|uids| _ = uids.insert(&task.uid)),
                Entry::Event(Event::Synced(_)) => {
                    let Some(uids) = snapshot.take() else { continue };
                    for (uid, life) in covered() {
                        let was_known = known_since.get(&(speaker, uid)).is_some_and(|since| *since < called);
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
            require!(seen.contains(uid) || record.vanished_in_blackout(life), "{name} never saw {}", life.name);
        }
    }
    Ok(())
}

/// On each replica, no state moves backward for any subscriber, and each task has one verdict for all of them.
pub fn ordered(record: &Record) -> Checked {
    let mut verdicts = HashMap::new();
    for history @ History { name, .. } in &record.histories {
        let mut states = HashMap::new();
        for (replica, _, task) in history.tasks_by_replica() {
            let (pod, state) = (&task.pod_name, task.state());
            let before = states.insert((replica, &task.uid), state).unwrap_or_default();
            require!(before <= state, "{name} saw {pod} go from {before:?} back to {state:?}");
            if state.is_terminal() {
                let this = verdict_of(task);
                let first = verdicts.entry((replica, &task.uid)).or_insert_with(|| this.clone());
                require!(*first == this, "{pod} has two verdicts: {first} and {this}");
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
                // A replica that is behind another can get a task between its snapshot and the look-up.
                Entry::Found(task) if !(history.has_selector && record.life(&task.uid)?.leaves_selector) => continue,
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
                    if !ending.starts_with("KILLED") && (record.exited_in_blackout(life) || life.has_misjudged_pod) => {
                }
                // docs/jobs.md: a Job whose last try failed unseen has its condition's reason, or that of a pod
                // whose exit and deletion first showed together.
                (_, Some((TaskState::Failed, "BackoffLimitExceeded" | "Deleted")))
                    if ending.starts_with("FAILED") && life.has_misjudged_pod => {}
                (_, Some((state, reason))) => {
                    let shown = ending_of(state, reason);
                    require!(shown == *ending, "{name} saw {pod} end {shown}, not {ending}");
                }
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
                    // A verdict may be another replica's, which was ahead.
                    let may_be_adopted = record.replicas > 1 && task.state().is_terminal();
                    let is_next = may_be_adopted || versions(task) <= before.map_or(0, versions) + 1;
                    require!(is_next || before.is_none() && !is_past_snapshot, "{name} missed a version of {pod}");
                }
                _ => {}
            }
        }
    }
    require!(resumptions > 0, "no stream was resumed");
    Ok(())
}

/// Heartbeats admit each outage. A task is lost only with its history, and never during an outage. A Job is unverified
/// only for want of a pod's verdict.
pub fn honest(record: &Record) -> Checked {
    for history @ History { name, .. } in &record.histories {
        for (time, beat) in history.heartbeats() {
            require!(beat.live == beat.stale_since.is_none(), "{name} got {beat:?} at {time}");
            require!(!beat.live || beat.store_down_since.is_none(), "{name}'s replica was live without its store");
        }
        let is_witnessed = |outage: &&Outage| history.witness_of.is_some_and(|it| outage.replicas.contains(&it));
        let last_beat = |span: &Range<_>| history.heartbeats().rfind(|(time, _)| span.contains(time));
        for Outage { span, .. } in record.outages.iter().filter(is_witnessed) {
            require!(last_beat(span).is_some_and(|(_, beat)| !beat.live), "{name} was not told of the outage {span:?}");
        }
        for Outage { span, .. } in record.store_outages.iter().filter(is_witnessed) {
            let was_told = last_beat(span).is_some_and(|(_, beat)| beat.store_down_since.is_some());
            require!(was_told, "{name} was not told of the store's outage {span:?}");
        }
        for (_, entry) in &history.entries {
            let (uid, declared) = match entry {
                Entry::Event(Event::Task(job)) | Entry::Found(job) if job.reason == "Unverified" => {
                    let Life { name: job, has_misjudged_pod, .. } = record.life(&job.uid)?;
                    require!(*has_misjudged_pod, "{job} was unverified to {name}, though its pods have their verdicts");
                    continue;
                }
                Entry::Event(Event::Task(task)) | Entry::Found(task) if task.state() == TaskState::Lost => {
                    (&task.uid, task.history.last().and_then(|last| api::from_timestamp(last.time?)))
                }
                Entry::NotFound(uid) => (uid, None),
                _ => continue,
            };
            let life @ Life { name: pod, .. } = record.life(uid)?;
            require!(
                record.vanished_in_blackout(life),
                "{pod} was lost to {name}, though the API server had its history"
            );
            let mut of_all = record.outages.iter().filter(|outage| outage.replicas.len() == record.replicas);
            let outage = of_all.find(|outage| declared.is_some_and(|time| outage.span.contains(&time)));
            require!(outage.is_none(), "{pod} was declared lost during the outage {outage:?}");
        }
    }
    let has_witness = |replica| {
        record.histories.iter().any(|history| history.witness_of == Some(replica) && history.heartbeats().count() > 0)
    };
    require!(record.replicas > 0 && (0..record.replicas).all(has_witness), "a replica's heartbeats were not watched");
    Ok(())
}

/// An expected key that never had a pod is reported. One whose pod podherd could know of is not.
/// For Jobs, the keys are names, and `missing` is `GetJob`'s `NOT_FOUND`.
pub fn reconciling(record: &Record) -> Checked {
    let mut ghosts = 0;
    for History { name, entries, .. } in &record.histories {
        let (mut called, mut unreported, mut reported) = (Timestamp::MIN, HashSet::new(), HashSet::new());
        for (time, entry) in entries {
            match entry {
                Entry::Called { expected_keys, .. } => (called, unreported) = (*time, expected_keys.iter().collect()),
                Entry::Event(Event::Missing(api::Missing { key })) => {
                    require!(unreported.remove(key), "{name} was told of {key} unasked, or twice");
                    let is_knowable = |life: &Life| life.created < called && !record.vanished_in_blackout(life);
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

/// Every replica shows a task the same verdict, which is the store's, and shows none that it could not have committed
/// or read. Its snapshots have what others have shown.
pub fn agreed(record: &Record) -> Checked {
    let mut verdicts = HashMap::new();
    for history @ History { name, .. } in &record.histories {
        for (replica, time, task) in history.tasks_by_replica().filter(|(.., task)| task.state().is_terminal()) {
            let (pod, this) = (&task.pod_name, verdict_of(task));
            let (other, first) = verdicts.entry(&task.uid).or_insert_with(|| (replica, this.clone()));
            require!(*first == this, "{pod} has two verdicts: {first} on replica {other}, {this} on {replica}");

            let undisturbed_until = record.life(&task.uid)?.undisturbed_until.unwrap_or(time);
            for Outage { replicas, span } in &record.store_outages {
                let is_within = span.contains(&undisturbed_until) && span.contains(&time);
                require!(!(is_within && replicas.contains(&replica)), "{name} saw {pod} end while the store was down");
            }
        }
    }
    for (uid, (_, shown)) in &verdicts {
        let (pod, stored) = (&record.life(uid)?.name, record.stored.get(*uid));
        let stored = stored.ok_or_else(|| format!("the store lacks {pod}, which was shown as {shown}"))?;
        require!(stored == shown, "{pod} was shown as {shown}, and the store has {stored}");
    }
    require!(!verdicts.is_empty(), "no verdict was shown");
    snapshots_have_earlier_verdicts(record)
}

/// Unless its replica is without the store, a snapshot has each verdict that anyone was shown before the call.
fn snapshots_have_earlier_verdicts(record: &Record) -> Checked {
    let mut ended_since = HashMap::<&str, Timestamp>::new();
    for (time, task) in record.histories.iter().flat_map(History::tasks).filter(|(_, it)| it.state().is_terminal()) {
        ended_since.entry(&task.uid).and_modify(|since| *since = time.min(*since)).or_insert(time);
    }
    for history @ History { name, .. } in &record.histories {
        let (mut speaker, mut called, mut snapshot) = (0, Timestamp::MIN, Some(HashMap::new()));
        for (time, entry) in &history.entries {
            match (entry, &mut snapshot) {
                (Entry::Called { replica, .. }, _) => (speaker, called) = (*replica, *time),
                (Entry::Event(Event::Reset(_)), _) => snapshot = Some(HashMap::new()),
                (Entry::Event(Event::Task(task)), Some(states)) => _ = states.entry(&*task.uid).or_insert(task.state()),
                (Entry::Event(Event::Synced(_)), _) => {
                    let Some(states) = snapshot.take() else { continue };
                    if record.was_without_store(speaker, called..*time) {
                        continue;
                    }
                    for (uid, _) in ended_since.iter().filter(|(_, since)| **since < called) {
                        let life @ Life { name: pod, .. } = record.life(uid)?;
                        let may_lack = history.has_selector && life.leaves_selector;
                        let has_verdict = states.get(uid).is_some_and(|state| state.is_terminal());
                        require!(has_verdict || may_lack, "{name}'s snapshot at {time} lacks the verdict of {pod}");
                    }
                }
                _ => {}
            }
        }
    }
    Ok(())
}

/// No stream, look-up, store or report has a success whose work had not run to the end.
pub fn earned(record: &Record) -> Checked {
    let mut shown = Vec::new();
    for history in &record.histories {
        shown.extend(history.tasks().map(|(time, task)| (&*history.name, time, &task.uid, task.state())));
    }
    let reported = record.reports.iter().map(|report| (&*report.author, &report.verdicts));
    for (source, verdicts) in reported.chain([("the store", &record.stored)]) {
        shown.extend(verdicts.iter().map(|(uid, Verdict(task))| (source, Timestamp::MAX, uid, task.state())));
    }
    shown.retain(|(.., state)| *state == TaskState::Succeeded);
    for (source, time, uid, _) in &shown {
        let Life { name, work_done, .. } = record.life(uid)?;
        let done = work_done.ok_or_else(|| format!("{source} has {name} as SUCCEEDED, but its work was cut short"))?;
        require!(done <= *time, "{source} had {name} as SUCCEEDED at {time}, before its work was done");
    }
    require!(shown.iter().any(|(_, time, ..)| *time < Timestamp::MAX), "no success was shown");
    Ok(())
}
