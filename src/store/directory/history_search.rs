//! Searches and look-ups in the history file.

use std::{collections::BTreeMap, ops::Bound, sync::Arc};

use foldhash::HashSet;
use redb::{ReadTransaction, ReadableTable};

use super::{
    history_packs::{KeyBounds, PackReader},
    history_tables::{Brief, Details, FactsKey, Shelf, check_same_row, details_from, facts_from, lineage_from},
    redb_file::open_if_present,
};
use crate::{
    model::{Pairs, Text, Uid},
    search::{Criteria, Doubts, Facts, Order, Page, Sieve, Tally},
    store::{
        interface::{ROWS_BETWEEN_CHECKS, Search},
        row,
    },
    work::{Kind, Snapshot},
};

/// The history as it was at one moment. Reading it holds up no write.
pub struct HistorySearch(pub(super) ReadTransaction);

impl HistorySearch {
    pub fn get(&self, kind: Kind, uid: &str) -> Result<Option<Arc<Snapshot>>, redb::Error> {
        let Some(rows) = open_if_present(&self.0, Shelf::of(kind).rows)? else { return Ok(None) };
        let Some(entry) = rows.get(uid)? else { return Ok(None) };
        let (_, _, message, evidence) = entry.value();
        Ok(Some(row::decode(kind, message, evidence)?.0))
    }

    /// As `Store::newest_in_history`.
    pub fn newest(&self, criteria: &Criteria) -> Result<Vec<Arc<Snapshot>>, redb::Error> {
        let shelf = Shelf::of(criteria.kind);
        let (index, aliases) = if criteria.keys.is_empty() {
            (shelf.by_name, &criteria.pod_names)
        } else {
            (shelf.by_key, &criteria.keys)
        };
        let mut found = Vec::new();
        let Some(index) = open_if_present(&self.0, index)? else { return Ok(found) };
        for alias in aliases {
            let next_alias = format!("{alias}\0");
            let first_of = |alias| (alias, "", "", i64::MIN, i64::MIN, "");
            let mut newest: BTreeMap<[Text; 2], Arc<Snapshot>> = BTreeMap::new();
            for entry in index.range(first_of(alias.as_str())..first_of(next_alias.as_str()))?.rev() {
                let (key, _) = entry?;
                let (_, namespace, profile, created, _, uid) = key.value();
                let rival = newest.get(&[namespace, profile].map(Text::new));
                // The index does not order those that were created in the same second.
                let is_older = rival.is_some_and(|it| created < it.created.as_millisecond());
                if is_older || !criteria.namespaces.is_empty() && !criteria.namespaces.contains(namespace) {
                    continue;
                }
                if let Some(candidate) = self.get(criteria.kind, uid)?.filter(|it| criteria.matches(&Facts::of(it)))
                    && rival.is_none_or(|it| candidate.recency() > it.recency())
                {
                    newest.insert([namespace, profile].map(Text::new), candidate);
                }
            }
            found.extend(newest.into_values());
        }
        Ok(found)
    }

    /// Counts the matching tasks, except those in `counted`.
    pub fn count(&self, search: &Search, counted: &HashSet<Uid>, tally: &mut Tally) -> Result<(), redb::Error> {
        let criteria = &search.criteria;
        let reads_labels = criteria.reads_labels_or_names() || tally.reads_labels();
        for succeeded in outcomes(criteria) {
            self.scan_all(succeeded, search, reads_labels, |task, _| {
                if !counted.contains(task.uid) {
                    tally.add(task);
                }
            })?;
        }
        Ok(())
    }

    /// Gives the sieve the matching failures, except those in `sifted`.
    pub fn sift(&self, search: &Search, sifted: &HashSet<Uid>, sieve: &mut Sieve) -> Result<(), redb::Error> {
        self.scan_all(false, search, sieve.reads_labels_or_names(), |failure, brief| {
            if !sifted.contains(failure.uid) {
                sieve.add(search.criteria.kind, failure, lineage_from(brief));
            }
        })
    }

    /// As `Store::settle`.
    pub fn settle(&self, doubts: &mut Doubts) -> Result<(), redb::Error> {
        if let Some(jobs) = open_if_present(&self.0, Shelf::of(Kind::Job).rows)? {
            for uid in std::mem::take(&mut doubts.jobs) {
                if jobs.get(uid.as_str())?.is_none() {
                    doubts.jobs.insert(uid);
                }
            }
        }
        for kind in [Kind::Task, Kind::Job] {
            let Some(tries) = open_if_present(&self.0, Shelf::of(kind).tries)? else { continue };
            for retry in std::mem::take(&mut doubts.retries) {
                let last = (retry.slot, (retry.created_by, i64::MAX, true));
                let mut later = tries.range((Bound::Excluded((retry.slot, retry.after)), Bound::Included(last)))?;
                if later.next().transpose()?.is_none() {
                    doubts.retries.push(retry);
                }
            }
        }
        Ok(())
    }

    /// At least the tasks that belong on the page, each with its end, in any order.
    pub fn candidates(&self, search: &Search, page: &Page) -> Result<Vec<(i64, Arc<Snapshot>)>, redb::Error> {
        let criteria = &search.criteria;
        let mut found = Vec::new();
        for succeeded in outcomes(criteria) {
            let mut keys = Vec::new();
            self.scan_for_page(succeeded, search, page, |task| {
                if page.may_hold(task) {
                    keys.push((task.time, task.uid.to_owned()));
                }
                keys.len() < page.limit
            })?;
            let mut bytes = 0;
            for (time, uid) in keys {
                let Some(task) = self.get(criteria.kind, &uid)? else { continue };
                let is_full = bytes > page.max_bytes;
                bytes += task.encoded_len();
                found.push((time, task));
                if is_full {
                    break;
                }
            }
        }
        Ok(found)
    }

    /// Passes all matching tasks to `visit`.
    fn scan_all(
        &self,
        succeeded: bool,
        search: &Search,
        reads_details: bool,
        mut visit: impl FnMut(&Facts<'_>, &Brief<'_>),
    ) -> Result<(), redb::Error> {
        let shelf = Shelf::of(search.criteria.kind);
        let ended = search.criteria.ended.clone().unwrap_or(i64::MIN..i64::MAX);
        if ended.is_empty() || open_if_present(&self.0, shelf.sections)?.is_none() {
            return Ok(());
        }
        let first = (succeeded, ended.start, "");
        let end = (succeeded, ended.end, "");
        let mut matcher = RowMatcher::new(&search.criteria);
        let mut visit_row = |key: FactsKey<'_>, brief: Brief<'_>, details: Option<Details<'_>>| {
            if let Some(task) = matcher.facts_if_matching(key, brief, details) {
                visit(&task, &brief);
            }
        };

        let packs = PackReader::open(&self.0, &shelf)?;
        for section in packs.sections(first, end)?.iter().take_while(|_| !search.abandoned.is_cancelled()) {
            if section.is_packed {
                packs.read(section, reads_details, &mut visit_row)?;
                continue;
            }
            self.scan_rows(search, section.bounds_within(first, end), false, reads_details, |key, brief, details| {
                visit_row(key, brief, details);
                true
            })?;
        }
        Ok(())
    }

    /// Passes the matching tasks to `visit`, in the page's order, for as long as it returns true.
    fn scan_for_page(
        &self,
        succeeded: bool,
        search: &Search,
        page: &Page,
        mut visit: impl FnMut(&Facts<'_>) -> bool,
    ) -> Result<(), redb::Error> {
        let criteria = &search.criteria;
        let is_reversed = page.order == Order::NewestFirst;
        let mut ended = criteria.ended.clone().unwrap_or(i64::MIN..i64::MAX);
        match &page.after {
            Some(last) if is_reversed => ended.end = ended.end.min(last.time.saturating_add(1)),
            Some(last) => ended.start = ended.start.max(last.time),
            None => {}
        }
        if ended.is_empty() {
            return Ok(());
        }
        let bounds = (Bound::Included((succeeded, ended.start, "")), Bound::Excluded((succeeded, ended.end, "")));
        let mut matcher = RowMatcher::new(criteria);
        self.scan_rows(search, bounds, is_reversed, criteria.reads_labels_or_names(), |key, brief, details| {
            matcher.facts_if_matching(key, brief, details).is_none_or(|task| visit(&task))
        })
    }

    /// Reads rows one by one, for as long as `visit` returns true.
    fn scan_rows(
        &self,
        search: &Search,
        bounds: KeyBounds<'_>,
        is_reversed: bool,
        reads_details: bool,
        mut visit: impl FnMut(FactsKey<'_>, Brief<'_>, Option<Details<'_>>) -> bool,
    ) -> Result<(), redb::Error> {
        let shelf = Shelf::of(search.criteria.kind);
        let Some(briefs) = open_if_present(&self.0, shelf.briefs)? else { return Ok(()) };
        let mut briefs = briefs.range(bounds)?;
        let facts = reads_details.then(|| self.0.open_table(shelf.facts)).transpose()?;
        let mut facts = facts.as_ref().map(|table| table.range(bounds)).transpose()?;
        let mut rows = 0;
        while let Some(entry) = if is_reversed { briefs.next_back() } else { briefs.next() } {
            rows += 1;
            if rows % ROWS_BETWEEN_CHECKS == 0 && search.abandoned.is_cancelled() {
                break;
            }
            let (key, brief) = entry?;
            let fact =
                facts.as_mut().and_then(|it| if is_reversed { it.next_back() } else { it.next() }).transpose()?;
            if let Some((fact_key, _)) = &fact {
                check_same_row(key.value(), fact_key.value())?;
            }
            if !visit(key.value(), brief.value(), fact.as_ref().map(|(_, fact)| details_from(fact.value()))) {
                break;
            }
        }
        Ok(())
    }
}

/// Holds stored rows against a search's criteria.
struct RowMatcher<'c> {
    criteria: &'c Criteria,
    /// Those of the last row, which its facts borrow.
    labels: Pairs,
}

impl<'c> RowMatcher<'c> {
    fn new(criteria: &'c Criteria) -> Self {
        Self { criteria, labels: Pairs::default() }
    }

    fn facts_if_matching<'a>(
        &'a mut self,
        key: FactsKey<'a>,
        brief: Brief<'a>,
        details: Option<Details<'a>>,
    ) -> Option<Facts<'a>> {
        if let Some((.., labels)) = details {
            self.labels = Pairs::from_encoded(labels);
        }
        let mut task = facts_from(self.criteria.kind, key, brief, &self.labels);
        if let Some((name, key, _)) = details {
            task.pod_name = name;
            task.key = key;
        }
        self.criteria.matches(&task).then_some(task)
    }
}

/// The parts of the index to read.
fn outcomes(criteria: &Criteria) -> impl Iterator<Item = bool> {
    [false].into_iter().chain(criteria.allows_successes().then_some(true))
}
