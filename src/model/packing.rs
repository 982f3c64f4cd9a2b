//! What is encoded as protobuf once and then only copied: labels, and the length-delimited fields that they consist of.

use std::{fmt, sync::Arc};

use bytes::BufMut;
use prost::encoding::{WireType, decode_varint, encode_key, encode_varint, encoded_len_varint, key_len};

use super::Pool;
use crate::api::fields::{LABEL_KEY, LABEL_VALUE, LABELS};

/// Labels or annotations, sorted and packed into one shared allocation.
///
/// They are packed as the `labels` field of a `Task` or a `Job`, so that sending or storing them is a plain copy.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Pairs(Arc<[u8]>);

impl Pairs {
    /// Takes what `encoded` gave.
    pub fn from_encoded(encoded: &[u8]) -> Self {
        Self(encoded.into())
    }

    pub fn shared_in(self, pool: &Pool<[u8]>) -> Self {
        Self(pool.share(self.0))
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

    /// A `Task` or a `Job` that has only these, as its labels.
    pub fn encoded(&self) -> &[u8] {
        &self.0
    }

    /// Each key, and the rest of its entry.
    fn entries(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut rest = self.encoded();
        std::iter::from_fn(move || {
            let mut entry = take_field(LABELS, &mut rest)?;
            Some((take_field(LABEL_KEY, &mut entry)?, entry))
        })
    }
}

impl<'a> FromIterator<(&'a str, &'a str)> for Pairs {
    fn from_iter<I: IntoIterator<Item = (&'a str, &'a str)>>(pairs: I) -> Self {
        let mut pairs = Vec::from_iter(pairs);
        if pairs.is_empty() {
            return Self::default();
        }
        pairs.sort_unstable();
        let entry_length =
            |(key, value): (&str, &str)| field_length(LABEL_KEY, key.len()) + field_length(LABEL_VALUE, value.len());
        let mut packed = Vec::with_capacity(pairs.iter().map(|pair| field_length(LABELS, entry_length(*pair))).sum());
        for (key, value) in pairs {
            start_field(LABELS, entry_length((key, value)), &mut packed);
            for (tag, text) in [(LABEL_KEY, key), (LABEL_VALUE, value)] {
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
    text(take_field(LABEL_VALUE, &mut rest_of_entry).unwrap_or_default())
}

/// These bytes were packed from strings.
fn text(bytes: &[u8]) -> &str {
    str::from_utf8(bytes).unwrap_or_default()
}

/// The encoded size of a field that holds `length` bytes.
pub fn field_length(tag: u32, length: usize) -> usize {
    key_len(tag) + encoded_len_varint(length as u64) + length
}

/// Writes what comes before a field's `length` bytes.
#[inline]
pub fn start_field(tag: u32, length: usize, buffer: &mut impl BufMut) {
    encode_key(tag, WireType::LengthDelimited, buffer);
    encode_varint(length as u64, buffer);
}

/// Takes a field that is known to have `tag` off the front of `input`, and returns what it holds.
/// Looking up one label takes dozens of these, nearly all with a length of one byte.
#[inline(always)]
fn take_field<'a>(tag: u32, input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (length, rest) = match input.get(key_len(tag)..)? {
        [length @ ..0x80, rest @ ..] => (usize::from(*length), rest),
        field => long_length(field)?,
    };
    let (content, rest) = rest.split_at_checked(length)?;
    *input = rest;
    Some(content)
}

#[cold]
fn long_length(mut input: &[u8]) -> Option<(usize, &[u8])> {
    Some((decode_varint(&mut input).ok()?.try_into().ok()?, input))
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
