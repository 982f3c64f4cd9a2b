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
#[inline]
pub(super) fn take_field<'a>(tag: u32, input: &mut &'a [u8]) -> Option<&'a [u8]> {
    input.split_off(..key_len(tag))?;
    let length = decode_varint(input).ok()?;
    input.split_off(..length.try_into().ok()?)
}
