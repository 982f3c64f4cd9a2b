//! A set of a Job's completion indexes.
//!
//! It is copied, compared and stored at each change of the Job, so it has to stay small however the indexes are
//! scattered. It takes at most 8 KiB for each 65,536 of them.

use std::ops::RangeInclusive;

use base64::{Engine, prelude::BASE64_STANDARD};
use roaring::RoaringBitmap;
use serde::{Deserialize, Serialize};

/// With more ranges than this, the bitmap is the shorter form to store.
const MAX_STORED_RANGES: usize = 256;

/// A negative number is no index, and is never in it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "StoredIndexes", into = "StoredIndexes")]
pub struct Indexes(RoaringBitmap);

impl Indexes {
    pub fn contains(&self, index: i32) -> bool {
        u32::try_from(index).is_ok_and(|index| self.0.contains(index))
    }

    pub fn insert(&mut self, index: i32) {
        self.0.extend(u32::try_from(index).ok());
    }

    pub fn remove(&mut self, index: i32) {
        if let Ok(index) = u32::try_from(index) {
            self.0.remove(index);
        }
    }

    pub fn count_within(&self, first: i32, last: i32) -> i64 {
        without_negatives(first, last).map_or(0, |range| self.0.range_cardinality(range).cast_signed())
    }
}

fn without_negatives(first: i32, last: i32) -> Option<RangeInclusive<u32>> {
    Some(first.max(0).cast_unsigned()..=u32::try_from(last).ok()?)
}

/// Only one of the two is filled.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct StoredIndexes {
    /// The first and the last index of each range.
    succeeded_indexes: Vec<(i32, i32)>,
    /// Roaring's portable format, in base64.
    #[serde(skip_serializing_if = "Option::is_none")]
    succeeded_bitmap: Option<String>,
}

impl From<Indexes> for StoredIndexes {
    fn from(Indexes(mut bitmap): Indexes) -> Self {
        let mut indexes = bitmap.iter();
        let ranges = std::iter::from_fn(|| indexes.next_range()).take(MAX_STORED_RANGES + 1);
        let ranges = Vec::from_iter(ranges.map(|range| (range.start().cast_signed(), range.end().cast_signed())));
        if ranges.len() <= MAX_STORED_RANGES {
            return Self { succeeded_indexes: ranges, succeeded_bitmap: None };
        }
        bitmap.optimize();
        let mut bytes = Vec::new();
        // Writing to a vector can't fail.
        let _ = bitmap.serialize_into(&mut bytes);
        Self { succeeded_indexes: Vec::new(), succeeded_bitmap: Some(BASE64_STANDARD.encode(bytes)) }
    }
}

impl TryFrom<StoredIndexes> for Indexes {
    type Error = anyhow::Error;

    fn try_from(stored: StoredIndexes) -> anyhow::Result<Self> {
        let mut bitmap = match stored.succeeded_bitmap {
            Some(text) => RoaringBitmap::deserialize_from(&*BASE64_STANDARD.decode(text)?)?,
            None => RoaringBitmap::new(),
        };
        for range in stored.succeeded_indexes.into_iter().filter_map(|(first, last)| without_negatives(first, last)) {
            bitmap.insert_range(range);
        }
        // Runs would grow with each further hole.
        bitmap.remove_run_compression();
        Ok(Self(bitmap))
    }
}
