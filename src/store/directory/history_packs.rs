//! Packed copies of what a count reads in the history, so that it needs one read for thousands of rows.
//!
//! The rows of `briefs` and `facts` are divided into sections, each from its own key to the next section's. A change of
//! a row only marks its section as stale. A count reads a stale section row by row, until pruning has packed it again.

use std::{io, ops::Bound};

use lz4_flex::block::{compress_prepend_size, decompress_size_prepended};
use redb::{ReadOnlyTable, ReadTransaction, ReadableTable, Table, Value, WriteTransaction};

use super::history_tables::{Brief, Details, FactsKey, FactsValue, Shelf, check_same_row, details_from};

/// A section ends once it has this many rows, or their details take this much.
const SECTION_ROWS: usize = 2000;
const SECTION_BYTES: usize = 2 << 20;

/// The value of `packed_briefs` and of `packed_details`, before LZ4. Both have the same rows, in order.
type BriefPack = Vec<(FactsKey<'static>, Brief<'static>)>;
type DetailsPack = Vec<Details<'static>>;

/// The keys of some rows.
pub type KeyBounds<'a> = (Bound<FactsKey<'a>>, Bound<FactsKey<'a>>);

/// A `FactsKey` that borrows from no table.
struct OwnedKey(bool, i64, String);

impl OwnedKey {
    fn of((succeeded, time, uid): FactsKey<'_>) -> Self {
        Self(succeeded, time, uid.into())
    }

    fn get(&self) -> FactsKey<'_> {
        (self.0, self.1, &self.2)
    }
}

pub struct Section {
    start: OwnedKey,
    /// The start of the next.
    end: OwnedKey,
    pub is_packed: bool,
}

impl Section {
    /// The keys that are both its own and in `first..end`.
    pub fn bounds_within<'a>(&'a self, first: FactsKey<'a>, end: FactsKey<'a>) -> KeyBounds<'a> {
        (Bound::Included(self.start.get().max(first)), Bound::Excluded(self.end.get().min(end)))
    }
}

/// Failures and successes never share a section, so these two keys frame all sections of either.
fn first_key(succeeded: bool) -> FactsKey<'static> {
    (succeeded, i64::MIN, "")
}

fn last_key(succeeded: bool) -> FactsKey<'static> {
    (succeeded, i64::MAX, "")
}

/// The section in which `key` lies. There is one for the key of every row.
fn section_at(
    sections: &impl ReadableTable<FactsKey<'static>, bool>,
    key: FactsKey<'_>,
) -> Result<Option<Section>, redb::Error> {
    let (succeeded, ..) = key;
    let Some((start, is_packed)) = sections.range(first_key(succeeded)..=key)?.next_back().transpose()? else {
        return Ok(None);
    };
    let next = sections.range((Bound::Excluded(key), Bound::Included(last_key(succeeded))))?.next().transpose()?;
    let end = next.map_or(OwnedKey::of(last_key(succeeded)), |(start, _)| OwnedKey::of(start.value()));
    Ok(Some(Section { start: OwnedKey::of(start.value()), end, is_packed: is_packed.value() }))
}

pub struct PackReader {
    sections: ReadOnlyTable<FactsKey<'static>, bool>,
    briefs: ReadOnlyTable<FactsKey<'static>, &'static [u8]>,
    details: ReadOnlyTable<FactsKey<'static>, &'static [u8]>,
}

impl PackReader {
    pub fn open(transaction: &ReadTransaction, shelf: &Shelf) -> Result<Self, redb::Error> {
        Ok(Self {
            sections: transaction.open_table(shelf.sections)?,
            briefs: transaction.open_table(shelf.packed_briefs)?,
            details: transaction.open_table(shelf.packed_details)?,
        })
    }

    /// The sections that can have rows in `first..end`, in order.
    pub fn sections(&self, first: FactsKey<'_>, end: FactsKey<'_>) -> Result<Vec<Section>, redb::Error> {
        let mut sections = Vec::from_iter(section_at(&self.sections, first)?);
        for entry in self.sections.range((Bound::Excluded(first), Bound::Excluded(end)))? {
            sections.extend(section_at(&self.sections, entry?.0.value())?);
        }
        Ok(sections)
    }

    /// Passes on every row of a packed section. Without `reads_details`, it has none.
    pub fn read(
        &self,
        section: &Section,
        reads_details: bool,
        mut visit: impl FnMut(FactsKey<'_>, Brief<'_>, Option<Details<'_>>),
    ) -> Result<(), redb::Error> {
        let briefs = unpack(&self.briefs, section)?;
        let details = reads_details.then(|| unpack(&self.details, section)).transpose()?;
        let mut details = details.as_deref().map(DetailsPack::from_bytes).into_iter().flatten();
        for (key, brief) in BriefPack::from_bytes(&briefs) {
            visit(key, brief, details.next());
        }
        Ok(())
    }
}

fn unpack(packs: &ReadOnlyTable<FactsKey<'static>, &'static [u8]>, section: &Section) -> Result<Vec<u8>, redb::Error> {
    let pack = packs.get(section.start.get())?.ok_or_else(|| io::Error::other("a packed section is missing"))?;
    Ok(decompress_size_prepended(pack.value()).map_err(io::Error::other)?)
}

pub struct PackWriter<'t> {
    sections: Table<'t, FactsKey<'static>, bool>,
    briefs: Table<'t, FactsKey<'static>, &'static [u8]>,
    details: Table<'t, FactsKey<'static>, &'static [u8]>,
}

impl<'t> PackWriter<'t> {
    pub fn open(transaction: &'t WriteTransaction, shelf: &Shelf) -> Result<Self, redb::Error> {
        Ok(Self {
            sections: transaction.open_table(shelf.sections)?,
            briefs: transaction.open_table(shelf.packed_briefs)?,
            details: transaction.open_table(shelf.packed_details)?,
        })
    }

    pub fn clear(&mut self) -> Result<(), redb::Error> {
        self.sections.retain(|_, _| false)?;
        self.briefs.retain(|_, _| false)?;
        self.details.retain(|_, _| false)?;
        Ok(())
    }

    /// Call it for each row that is added or removed.
    pub fn mark_stale(&mut self, row: FactsKey<'_>) -> Result<(), redb::Error> {
        let (succeeded, ..) = row;
        let start = match section_at(&self.sections, row)? {
            Some(section) if !section.is_packed => return Ok(()),
            Some(section) => section.start,
            None => OwnedKey::of(first_key(succeeded)),
        };
        self.sections.insert(start.get(), false)?;
        self.briefs.remove(start.get())?;
        self.details.remove(start.get())?;
        Ok(())
    }

    /// Packs the last stale section, and returns whether there was one. The rows that don't fit stay stale, as a
    /// section of their own.
    pub fn pack_one(
        &mut self,
        briefs: &Table<'t, FactsKey<'static>, Brief<'static>>,
        facts: &Table<'t, FactsKey<'static>, FactsValue<'static>>,
    ) -> Result<bool, redb::Error> {
        let Some(section) = self.last_stale()? else { return Ok(false) };
        let start = section.start.get();
        let keys = start..section.end.get();
        let mut rows = Vec::new();
        let mut bytes = 0;
        for (brief, fact) in briefs.range(keys.clone())?.zip(facts.range(keys)?) {
            let (key, brief) = brief?;
            if rows.len() == SECTION_ROWS || bytes >= SECTION_BYTES {
                self.sections.insert(key.value(), false)?;
                break;
            }
            let (fact_key, fact) = fact?;
            check_same_row(key.value(), fact_key.value())?;
            let (name, alias, labels) = details_from(fact.value());
            bytes += name.len() + alias.len() + labels.len();
            rows.push((key, brief, fact));
        }
        if rows.is_empty() {
            self.sections.remove(start)?;
            return Ok(true);
        }

        let briefs = Vec::from_iter(rows.iter().map(|(key, brief, _)| (key.value(), brief.value())));
        let details = Vec::from_iter(rows.iter().map(|(.., fact)| details_from(fact.value())));
        self.briefs.insert(start, &*compress_prepend_size(&BriefPack::as_bytes(&briefs)))?;
        self.details.insert(start, &*compress_prepend_size(&DetailsPack::as_bytes(&details)))?;
        self.sections.insert(start, true)?;
        Ok(true)
    }

    fn last_stale(&self) -> Result<Option<Section>, redb::Error> {
        for entry in self.sections.iter()?.rev() {
            let (start, is_packed) = entry?;
            if !is_packed.value() {
                return section_at(&self.sections, start.value());
            }
        }
        Ok(None)
    }
}
