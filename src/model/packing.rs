//! Length-delimited protobuf fields, for what is encoded once and then only copied.

use bytes::BufMut;
use prost::encoding::{WireType, decode_varint, encode_key, encode_varint, encoded_len_varint, key_len};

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
pub(super) fn take_field<'a>(tag: u32, input: &mut &'a [u8]) -> Option<&'a [u8]> {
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
