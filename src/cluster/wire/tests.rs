//! What a real API server does not send: cut-off, split and damaged input.

use prost::encoding::{WireType, encode_key, encode_varint};

use super::*;
use crate::model::Pod;

fn field(tag: u32, payload: impl AsRef<[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    encode_key(tag, WireType::LengthDelimited, &mut bytes);
    encode_varint(payload.as_ref().len() as u64, &mut bytes);
    [&bytes, payload.as_ref()].concat()
}

fn enveloped(message: &[u8]) -> Vec<u8> {
    [b"k8s\0".to_vec(), field(1, field(1, "v1")), field(2, message), field(3, "")].concat()
}

/// Three pods: a plain one, one whose phase is a number, and one whose message is not UTF-8.
fn pods() -> [Vec<u8>; 3] {
    let pod = |uid, status: &[u8]| [field(1, field(5, uid)), field(3, status)].concat();
    [pod("a", &field(1, "Running")), pod("b", &[1 << 3, 7]), pod("c", &field(3, b"caf\xc3"))]
}

fn list() -> Vec<u8> {
    enveloped(&[field(1, field(2, "42")), pods().map(|pod| field(2, pod)).concat()].concat())
}

/// Each pod's UID and message, or its UID alone where it can't be decoded.
fn describe(encoded: &Encoded<'_>) -> String {
    match Decoder::default().decode::<Pod>(encoded) {
        Ok(pod) => format!("{}:{}", pod.meta.uid, pod.message),
        Err(_) => encoded.identity().unwrap().0.to_string(),
    }
}

const DESCRIBED: [&str; 3] = ["a:", "b", "c:caf\u{fffd}"];

fn read_list(format: Format, bytes: &[u8], chunk_size: usize) -> Result<Vec<String>, DecodeError> {
    let (mut reader, mut items) = (ListReader::new(format), Vec::new());
    let mut item = |encoded: Encoded<'_>| items.push(describe(&encoded));
    bytes.chunks(chunk_size).try_for_each(|chunk| reader.push(chunk, &mut item))?;
    assert_eq!(reader.finish(&mut item)?.version.0, "42");
    Ok(items)
}

const JSON_PODS: [&str; 3] = [
    r#"{"metadata":{"uid":"a"}}"#,
    r#"{"metadata":{"uid":"b"},"status":{"phase":[]}}"#,
    r#"{"metadata":{"uid":"c"},"status":{"message":"caf\ufffd"}}"#,
];

#[test]
fn a_list_reads_the_same_in_any_chunks_and_a_bad_object_costs_only_itself() {
    let json = format!(r#"{{"metadata":{{"resourceVersion":"42"}},"items":[{}]}}"#, JSON_PODS.join(","));
    for (format, bytes) in [(Format::Protobuf, list()), (Format::Json, json.into_bytes())] {
        for chunk_size in 1..=bytes.len() {
            assert_eq!(read_list(format, &bytes, chunk_size).unwrap(), DESCRIBED);
        }
    }
}

#[test]
fn a_list_that_is_cut_short_is_an_error() {
    let (list, trailer) = (list(), field(3, "").len());
    for length in 0..list.len() - trailer {
        assert!(read_list(Format::Protobuf, &list[..length], 7).is_err(), "{length} bytes passed for a list");
    }
}

#[test]
fn a_watch_reads_the_same_in_any_chunks() {
    let frame = |pod: Vec<u8>| {
        let event = [field(1, "ADDED"), field(2, field(1, enveloped(&pod)))].concat();
        [&(event.len() as u32).to_be_bytes()[..], &event].concat()
    };
    let json = JSON_PODS.map(|pod| format!("{{\"type\":\"ADDED\",\"object\":{pod}}}\n")).concat();
    for (format, bytes) in [(Format::Protobuf, pods().map(frame).concat()), (Format::Json, json.into_bytes())] {
        for chunk_size in 1..=bytes.len() {
            let (mut reader, mut items) = (WatchReader::new(format), Vec::new());
            for chunk in bytes.chunks(chunk_size) {
                let note = |event: WatchEvent<'_>| {
                    items.extend(if let WatchEvent::Applied(pod) = event { Some(describe(&pod)) } else { None })
                };
                reader.push(chunk, note).unwrap();
            }
            assert_eq!(items, DESCRIBED);
        }
    }
}
