//! The tables of the history file, and keeping them in step.

use std::{borrow::Cow, ops::Bound, sync::Arc};

use redb::{ReadableTable, Table, TableDefinition, WriteTransaction};

use super::history_packs::PackWriter;
use crate::{
    api::{Fault, TaskState},
    engine::Row,
    model::Pairs,
    search::{Facts, Rank, rank},
    store::row,
    work::{Kind, Lineage, Snapshot, Standing},
};

/// The most rows that one transaction removes or one page holds.
pub const STEP: usize = 1000;

/// The end time in milliseconds, the namespace, the `Task` or `Job`, and its `Evidence`.
type HistoryEntry<'a> = (i64, &'a str, &'a [u8], &'a [u8]);
/// The name or the key; the namespace and profile; the creation and the end; and the UID.
type AliasKey<'a> = (&'a str, &'a str, &'a str, i64, i64, &'a str);
/// Whether it succeeded, its end, and its UID. Failures are few, so a search for them reads little.
pub type FactsKey<'a> = (bool, i64, &'a str);
/// The state, fault and run time; the namespace, name, profile, key, node and reason; and the labels.
/// A Job has its CronJob in place of a profile, and its condition's reason in place of a node.
pub type FactsValue<'a> = (i32, i32, i64, &'a str, &'a str, &'a str, &'a str, &'a str, &'a str, &'a [u8]);
/// All that a search reads but the labels, the name and the key. Those are large, and most searches do without.
/// It has the state, fault, run time, CPU time and GPU time; the namespace, profile, node, reason, workload and zone,
/// with a Job's as in `FactsValue`; and the lineage.
pub type Brief<'a> =
    ((i32, i32, i64, i64, i64), &'a str, &'a str, &'a str, &'a str, &'a str, &'a str, StoredLineage<'a>);
type StoredLineage<'a> = (Option<i64>, Option<i64>, u8, i64, &'a str);
/// What a `Brief` lacks: the name, the key and the labels.
pub type Details<'a> = (&'a str, &'a str, &'a [u8]);

/// The tables of one kind.
pub struct Shelf {
    /// By UID.
    pub rows: TableDefinition<'static, &'static str, HistoryEntry<'static>>,
    by_end: TableDefinition<'static, (i64, &'static str), ()>,
    by_namespace: TableDefinition<'static, (&'static str, i64, &'static str), ()>,
    /// Namespace → the bytes of its rows.
    pub usage: TableDefinition<'static, &'static str, u64>,
    pub facts: TableDefinition<'static, FactsKey<'static>, FactsValue<'static>>,
    /// It has the same keys as `facts`.
    pub briefs: TableDefinition<'static, FactsKey<'static>, Brief<'static>>,
    /// The key at which each section of those two starts, and whether it is packed.
    pub sections: TableDefinition<'static, FactsKey<'static>, bool>,
    pub packed_briefs: TableDefinition<'static, FactsKey<'static>, &'static [u8]>,
    pub packed_details: TableDefinition<'static, FactsKey<'static>, &'static [u8]>,
    /// A slot, and the rank of a try in it.
    pub tries: TableDefinition<'static, (i64, Rank), ()>,
    pub by_name: TableDefinition<'static, AliasKey<'static>, ()>,
    pub by_key: TableDefinition<'static, AliasKey<'static>, ()>,
}

impl Shelf {
    pub fn of(kind: Kind) -> Self {
        let name = |of_tasks, of_jobs| if kind == Kind::Task { of_tasks } else { of_jobs };
        Self {
            rows: TableDefinition::new(name("history", "job_history")),
            by_end: TableDefinition::new(name("by_end", "job_by_end")),
            by_namespace: TableDefinition::new(name("by_namespace", "job_by_namespace")),
            usage: TableDefinition::new(name("usage", "job_usage")),
            facts: TableDefinition::new(name("facts", "job_facts")),
            briefs: TableDefinition::new(name("briefs", "job_briefs")),
            sections: TableDefinition::new(name("sections", "job_sections")),
            packed_briefs: TableDefinition::new(name("packed_briefs", "job_packed_briefs")),
            packed_details: TableDefinition::new(name("packed_details", "job_packed_details")),
            tries: TableDefinition::new(name("tries", "job_tries")),
            by_name: TableDefinition::new(name("by_name", "job_by_name")),
            by_key: TableDefinition::new(name("by_key", "job_by_key")),
        }
    }
}

/// A shelf, open for writing.
pub struct OpenShelf<'t> {
    kind: Kind,
    rows: Table<'t, &'static str, HistoryEntry<'static>>,
    by_end: Table<'t, (i64, &'static str), ()>,
    by_namespace: Table<'t, (&'static str, i64, &'static str), ()>,
    usage: Table<'t, &'static str, u64>,
    facts: Table<'t, FactsKey<'static>, FactsValue<'static>>,
    briefs: Table<'t, FactsKey<'static>, Brief<'static>>,
    packs: PackWriter<'t>,
    tries: Table<'t, (i64, Rank), ()>,
    by_name: Table<'t, AliasKey<'static>, ()>,
    by_key: Table<'t, AliasKey<'static>, ()>,
}

impl<'t> OpenShelf<'t> {
    pub fn open(transaction: &'t WriteTransaction, kind: Kind) -> Result<Self, redb::Error> {
        let shelf = Shelf::of(kind);
        Ok(Self {
            kind,
            rows: transaction.open_table(shelf.rows)?,
            by_end: transaction.open_table(shelf.by_end)?,
            by_namespace: transaction.open_table(shelf.by_namespace)?,
            usage: transaction.open_table(shelf.usage)?,
            facts: transaction.open_table(shelf.facts)?,
            briefs: transaction.open_table(shelf.briefs)?,
            packs: PackWriter::open(transaction, &shelf)?,
            tries: transaction.open_table(shelf.tries)?,
            by_name: transaction.open_table(shelf.by_name)?,
            by_key: transaction.open_table(shelf.by_key)?,
        })
    }

    pub fn insert(&mut self, row: &Row) -> Result<(), redb::Error> {
        let (snapshot, _) = row;
        let uid = &*snapshot.uid;
        let namespace = snapshot.namespace.as_str();
        let ended = row::ended_at(row).unwrap_or_default().as_millisecond();
        let (message, evidence) = row::encode(row)?;
        self.remove(uid)?;
        self.rows.insert(uid, (ended, namespace, &*message, &*evidence))?;
        self.by_end.insert((ended, uid), ())?;
        self.by_namespace.insert((namespace, ended, uid), ())?;
        let facts = Facts::of(snapshot);
        self.index(snapshot, &facts, ended)?;
        self.facts.insert(key_of(&facts), value_of(self.kind, &facts))?;
        let usage = self.usage.get(namespace)?.map_or(0, |usage| usage.value());
        self.usage.insert(namespace, usage + message.len() as u64)?;
        Ok(())
    }

    /// The UIDs of some of the rows that ended before `oldest`.
    pub fn ended_before(&self, oldest: i64) -> Result<Vec<String>, redb::Error> {
        self.by_end.range(..(oldest, ""))?.take(STEP).map(|entry| Ok(entry?.0.value().1.to_owned())).collect()
    }

    /// The end, the kind and the UID of some of the namespace's oldest rows.
    pub fn oldest_of(&self, namespace: &str) -> Result<Vec<(i64, Kind, String)>, redb::Error> {
        let mut oldest = Vec::new();
        for entry in self.by_namespace.range((namespace, i64::MIN, "")..(namespace, i64::MAX, ""))?.take(STEP) {
            let (key, _) = entry?;
            let (_, ended, uid) = key.value();
            oldest.push((ended, self.kind, uid.to_owned()));
        }
        Ok(oldest)
    }

    /// Packs a stale section, and returns whether there was one.
    pub fn pack_one(&mut self) -> Result<bool, redb::Error> {
        self.packs.pack_one(&self.briefs, &self.facts)
    }

    /// Makes the tables anew that podherd 0.2.0 does not keep.
    pub fn index_anew(&mut self) -> Result<(), redb::Error> {
        self.by_name.retain(|_, ()| false)?;
        self.by_key.retain(|_, ()| false)?;
        self.briefs.retain(|_, _| false)?;
        self.packs.clear()?;
        self.tries.retain(|_, ()| false)?;
        let mut last_uid = String::new();
        loop {
            let mut page = Vec::new();
            for entry in self.rows.range((Bound::Excluded(&*last_uid), Bound::Unbounded))?.take(STEP) {
                let (_, value) = entry?;
                let (ended, _, message, evidence) = value.value();
                page.push((row::decode(self.kind, message, evidence)?.0, ended));
            }
            let Some((last, _)) = page.last() else { return Ok(()) };
            last_uid = last.uid.to_string();
            for (snapshot, ended) in &page {
                self.index(snapshot, &Facts::of(snapshot), *ended)?;
            }
        }
    }

    fn index(&mut self, snapshot: &Snapshot, facts: &Facts<'_>, ended: i64) -> Result<(), redb::Error> {
        self.by_name.insert(alias_key(&snapshot.name, snapshot, ended), ())?;
        self.by_key.insert(alias_key(&snapshot.key, snapshot, ended), ())?;
        let lineage = Lineage::of(snapshot);
        self.briefs.insert(key_of(facts), brief_of(self.kind, facts, &lineage))?;
        self.packs.mark_stale(key_of(facts))?;
        if let Some(slot) = lineage.slot {
            self.tries.insert((slot, rank(facts, &lineage)), ())?;
        }
        Ok(())
    }

    pub fn remove(&mut self, uid: &str) -> Result<Option<Arc<Snapshot>>, redb::Error> {
        let Some(removed) = self.rows.remove(uid)? else { return Ok(None) };
        let (ended, namespace, message, evidence) = removed.value();
        let (snapshot, _) = row::decode(self.kind, message, evidence)?;
        let facts = Facts::of(&snapshot);
        self.facts.remove(key_of(&facts))?;
        self.packs.mark_stale(key_of(&facts))?;
        let lineage = self.briefs.remove(key_of(&facts))?.map(|brief| lineage_from(&brief.value())).unwrap_or_default();
        if let Some(slot) = lineage.slot {
            self.tries.remove((slot, rank(&facts, &lineage)))?;
        }
        self.by_end.remove((ended, uid))?;
        self.by_namespace.remove((namespace, ended, uid))?;
        self.by_name.remove(alias_key(&snapshot.name, &snapshot, ended))?;
        self.by_key.remove(alias_key(&snapshot.key, &snapshot, ended))?;
        let usage = self.usage.get(namespace)?.map_or(0, |usage| usage.value());
        match usage.saturating_sub(message.len() as u64) {
            0 => self.usage.remove(namespace)?,
            left => self.usage.insert(namespace, left)?,
        };
        Ok(Some(snapshot))
    }
}

fn alias_key<'a>(alias: &'a str, of: &'a Snapshot, ended: i64) -> AliasKey<'a> {
    (alias, &of.namespace, &of.profile, of.created.as_millisecond(), ended, &of.uid)
}

fn key_of<'a>(facts: &Facts<'a>) -> FactsKey<'a> {
    (facts.state == TaskState::Succeeded, facts.time, facts.uid)
}

fn value_of<'a>(kind: Kind, facts: &'a Facts<'_>) -> FactsValue<'a> {
    let Facts { state, fault, run_time, namespace, pod_name, key, reason, labels, .. } = facts;
    let profile = if kind == Kind::Task { facts.profile } else { facts.cron_job };
    let node = if kind == Kind::Task { facts.node } else { &facts.condition_reason };
    ((*state).into(), (*fault).into(), *run_time, namespace, pod_name, profile, key, node, reason, labels.encoded())
}

fn brief_of<'a>(kind: Kind, facts: &'a Facts<'_>, lineage: &'a Lineage) -> Brief<'a> {
    let (state, fault, run_time, namespace, _, profile, _, node, reason, _) = value_of(kind, facts);
    let numbers = (state, fault, run_time, facts.cpu_time, facts.gpu_time);
    // Only a failure's relations are ever read.
    let related = if facts.is_failure() { &*lineage.related } else { "" };
    let lineage = (lineage.run, lineage.slot, lineage.standing as u8, lineage.created, related);
    (numbers, namespace, profile, node, reason, &facts.workload, &facts.zone, lineage)
}

pub fn details_from((.., name, _, key, _, _, labels): FactsValue<'_>) -> Details<'_> {
    (name, key, labels)
}

/// Takes the keys at which a reader of both `briefs` and `facts` stands.
pub fn check_same_row(in_briefs: FactsKey<'_>, in_facts: FactsKey<'_>) -> std::io::Result<()> {
    if in_briefs == in_facts { Ok(()) } else { Err(std::io::Error::other("its tables `facts` and `briefs` disagree")) }
}

pub fn lineage_from(&(.., (run, slot, standing, created, related)): &Brief<'_>) -> Lineage {
    Lineage { run, slot, standing: Standing::from_repr(standing).unwrap_or_default(), created, related: related.into() }
}

/// The facts, with no name and no key.
pub fn facts_from<'a>(kind: Kind, (_, time, uid): FactsKey<'a>, brief: Brief<'a>, labels: &'a Pairs) -> Facts<'a> {
    let ((state, fault, run_time, cpu_time, gpu_time), namespace, profile, node, reason, workload, zone, _) = brief;
    let only_for = |wanted: Kind, text: &'a str| if kind == wanted { text } else { "" };
    Facts {
        uid,
        namespace,
        pod_name: "",
        profile: only_for(Kind::Task, profile),
        key: "",
        node: only_for(Kind::Task, node),
        zone: zone.into(),
        workload: workload.into(),
        cron_job: only_for(Kind::Job, profile),
        condition_reason: only_for(Kind::Job, node).into(),
        labels: Cow::Borrowed(labels),
        state: TaskState::try_from(state).unwrap_or_default(),
        reason: reason.into(),
        fault: Fault::try_from(fault).unwrap_or_default(),
        is_stuck: false,
        time,
        run_time,
        cpu_time,
        gpu_time,
    }
}
