use std::{fmt, sync::Arc};

use super::packing::{field_length, start_field, take_field};

/// Labels or annotations, sorted and packed into one shared allocation.
///
/// They are packed as the protobuf field `Task.labels`, so that sending or storing them is a plain copy.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Pairs(Arc<[u8]>);

const ENTRY_TAG: u32 = 20;
const KEY_TAG: u32 = 1;
const VALUE_TAG: u32 = 2;

impl Pairs {
    /// Takes what `encoded` gave.
    pub fn from_encoded(encoded: &[u8]) -> Self {
        Self(encoded.into())
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        self.entries().map(|(key, rest)| (text(key), value_in(rest)))
    }

    pub fn len(&self) -> usize {
        self.entries().count()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.entries().find(|(candidate, _)| *candidate == key.as_bytes()).map(|(_, rest)| value_in(rest))
    }

    /// The items of a comma-separated value.
    pub fn list(&self, key: &str) -> impl Iterator<Item = &str> + use<'_> {
        self.get(key).unwrap_or_default().split(',').map(str::trim).filter(|item| !item.is_empty())
    }

    /// A `Task` that has only these, as its labels.
    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    /// Each key, and the rest of its entry.
    fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = self.encoded();
        std::iter::from_fn(move || {
            let mut entry = take_field(ENTRY_TAG, &mut rest)?;
            Some((take_field(KEY_TAG, &mut entry)?, entry))
        })
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Pairs {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        pairs.sort_unstable();
        let entry_length =
            |(key, value): (&str, &str)| field_length(KEY_TAG, key.len()) + field_length(VALUE_TAG, value.len());
        let mut packed =
            Vec::with_capacity(pairs.iter().map(|pair| field_length(ENTRY_TAG, entry_length(*pair))).sum());
        for (key, value) in pairs {
            start_field(ENTRY_TAG, entry_length((key, value)), &mut packed);
            for (tag, text) in [(KEY_TAG, key), (VALUE_TAG, value)] {
                start_field(tag, text.len(), &mut packed);
                packed.extend_from_slice(text.as_bytes());
            }
        }
        Self(packed.into())
    }
}

impl fmt::Debug for Pairs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_map().entries(self.iter()).finish()
    }
}

fn value_in(mut rest_of_entry: &[u8]) -> &str {
    text(take_field(VALUE_TAG, &mut rest_of_entry).unwrap_or_default())
}

/// These bytes were packed from strings.
fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use prost::Message;

    use super::*;
    use crate::api::Task;

    #[test]
    fn pairs_of_any_length_read_back_in_order_and_as_a_tasks_labels() {
        let long = "é".repeat(10_000);
        let sorted = [("", "x\0y"), ("long", &long), ("m", " one, ,two"), ("z", "")];
        let pairs = Pairs::from_iter(sorted.into_iter().rev());

        assert_eq!(Vec::from_iter(pairs.iter()), sorted);
        assert_eq!((pairs.get("z"), pairs.get("y")), (Some(""), None));
        assert_eq!(Vec::from_iter(pairs.list("m")), ["one", "two"]);
        let labels = sorted.map(|(key, value)| (key.into(), value.into())).into();
        assert_eq!(Task::decode(pairs.encoded()).unwrap(), Task { labels, ..Task::default() });
    }
}
