//! Cutting lists and watch streams into objects as their bytes arrive.

use serde::Deserialize;
use serde_json::value::RawValue;

use super::{
    DecodeError, Encoded, Format,
    field::{Field, Payload, Str, messages, next_field, varint},
    meta::ListMeta,
};
use crate::model::Version;

const MAGIC: &[u8] = b"k8s\0";
/// Kubernetes' own decoder allows as much.
const MAX_OBJECT_BYTES: usize = 16 << 20;
const MAX_JSON_PAGE_BYTES: usize = 1 << 30;

messages! {
    Envelope {
        2 => raw: &'a [u8],
    }
    RawExtension {
        1 => raw: &'a [u8],
    }
    WatchFrame {
        1 => r#type: Str<'a>,
        2 => object: RawExtension<'a>,
    }
}

pub fn open_envelope(body: &[u8]) -> Result<&[u8], DecodeError> {
    let envelope = body.strip_prefix(MAGIC).ok_or_else(not_kubernetes)?;
    Ok(Envelope::read(envelope)?.raw)
}

fn not_kubernetes() -> DecodeError {
    DecodeError::new("a body that is not Kubernetes protobuf")
}

fn too_large() -> DecodeError {
    DecodeError::new("an object that is larger than any API server sends")
}

/// Feeds `chunk` to `consume`, after what it left over last time, and keeps what it leaves now.
fn with_leftover<E>(
    leftover: &mut Vec<u8>,
    chunk: &[u8],
    consume: impl FnOnce(&mut &[u8]) -> Result<(), E>,
) -> Result<(), E> {
    if leftover.is_empty() {
        let mut rest = chunk;
        consume(&mut rest)?;
        leftover.extend_from_slice(rest);
    } else {
        leftover.extend_from_slice(chunk);
        let mut rest = leftover.as_slice();
        consume(&mut rest)?;
        leftover.drain(..leftover.len() - rest.len());
    }
    Ok(())
}

#[derive(Debug, Default, PartialEq)]
pub struct ListPage {
    pub version: Version,
    /// Empty on the last page.
    pub next: String,
}

impl From<ListMeta<'_>> for ListPage {
    fn from(meta: ListMeta<'_>) -> Self {
        Self { version: Version((*meta.resource_version).into()), next: (*meta.r#continue).into() }
    }
}

/// Reads one page of a list. In protobuf it never holds more than one object's bytes.
pub struct ListReader {
    format: Format,
    leftover: Vec<u8>,
    position: ListPart,
    page: Option<ListPage>,
}

#[derive(Clone, Copy)]
enum ListPart {
    Start,
    Envelope,
    List { remaining: usize },
    End,
}

impl ListReader {
    pub fn new(format: Format) -> Self {
        Self { format, leftover: Vec::new(), position: ListPart::Start, page: None }
    }

    pub fn push(&mut self, chunk: &[u8], item: &mut impl FnMut(Encoded<'_>)) -> Result<(), DecodeError> {
        let Self { format, leftover, position, page } = self;
        if *format == Format::Json {
            leftover.extend_from_slice(chunk);
            return if leftover.len() > MAX_JSON_PAGE_BYTES { Err(too_large()) } else { Ok(()) };
        }
        with_leftover(leftover, chunk, |input| {
            while let Some(next) = position.step(input, page, item)? {
                *position = next;
            }
            if input.len() > MAX_OBJECT_BYTES { Err(too_large()) } else { Ok(()) }
        })
    }

    /// Fails for a list that was cut short, whose missing objects would pass for deleted.
    pub fn finish(self, item: &mut impl FnMut(Encoded<'_>)) -> Result<ListPage, DecodeError> {
        #[derive(Deserialize)]
        struct JsonList<'a> {
            #[serde(borrow)]
            metadata: ListMeta<'a>,
            #[serde(borrow)]
            items: Option<Vec<&'a RawValue>>,
        }

        let page = match (self.format, self.position) {
            (Format::Json, _) => {
                let list: JsonList<'_> = serde_json::from_slice(&self.leftover)?;
                list.items.into_iter().flatten().map(Encoded::json).for_each(item);
                Some(list.metadata.into())
            }
            (Format::Protobuf, ListPart::End) => self.page,
            (Format::Protobuf, _) => None,
        };
        page.filter(|page| !page.version.0.is_empty()).ok_or_else(|| DecodeError::new("an incomplete list"))
    }
}

impl ListPart {
    /// Consumes one piece of `input`, or nothing if it has not all arrived.
    fn step(
        self,
        input: &mut &[u8],
        page: &mut Option<ListPage>,
        item: &mut impl FnMut(Encoded<'_>),
    ) -> Result<Option<Self>, DecodeError> {
        const RAW_FIELD_KEY: u8 = 2 << 3 | 2;
        let mut rest = *input;
        let next = match self {
            Self::Start => match rest.split_off(..MAGIC.len()) {
                Some(MAGIC) => Some(Self::Envelope),
                Some(_) => return Err(not_kubernetes()),
                None => None,
            },
            Self::Envelope if rest.first() == Some(&RAW_FIELD_KEY) => {
                rest = &rest[1..];
                varint(&mut rest).ok().map(|length| Self::List { remaining: length.try_into().unwrap_or(usize::MAX) })
            }
            Self::Envelope => next_field(&mut rest).ok().map(|_| self),
            Self::List { remaining: 0 } => Some(Self::End),
            Self::List { remaining } => {
                let Ok(field) = next_field(&mut rest) else { return Ok(None) };
                let remaining = remaining.checked_sub(input.len() - rest.len()).ok_or_else(not_kubernetes)?;
                match field {
                    (1, Payload::Bytes(meta)) => *page = Some(ListMeta::read(meta)?.into()),
                    (2, Payload::Bytes(object)) => item(Encoded::protobuf(object)),
                    _ => {}
                }
                Some(Self::List { remaining })
            }
            Self::End => {
                *input = &[];
                None
            }
        };
        if next.is_some() {
            *input = rest;
        }
        Ok(next)
    }
}

pub enum WatchEvent<'a> {
    Applied(Encoded<'a>),
    Deleted(Encoded<'a>),
    Bookmark(Encoded<'a>),
    Error(Encoded<'a>),
}

/// Reads a watch: a line for each event in JSON, a length and a frame in protobuf.
pub struct WatchReader {
    format: Format,
    leftover: Vec<u8>,
}

impl WatchReader {
    pub fn new(format: Format) -> Self {
        Self { format, leftover: Vec::new() }
    }

    pub fn push(&mut self, chunk: &[u8], mut event: impl FnMut(WatchEvent<'_>)) -> Result<(), DecodeError> {
        let format = self.format;
        with_leftover(&mut self.leftover, chunk, |input| {
            while let Some(frame) = split_frame(format, input) {
                event(read_frame(format, frame)?);
            }
            if input.len() > MAX_OBJECT_BYTES { Err(too_large()) } else { Ok(()) }
        })
    }
}

fn split_frame<'a>(format: Format, input: &mut &'a [u8]) -> Option<&'a [u8]> {
    let (frame, rest) = match format {
        Format::Json => {
            let line = input.trim_ascii_start();
            line.split_at(memchr::memchr(b'\n', line)?)
        }
        Format::Protobuf => {
            let (length, rest) = input.split_first_chunk()?;
            rest.split_at_checked(u32::from_be_bytes(*length).try_into().ok()?)?
        }
    };
    *input = rest;
    Some(frame)
}

fn read_frame(format: Format, frame: &[u8]) -> Result<WatchEvent<'_>, DecodeError> {
    #[derive(Deserialize)]
    struct JsonFrame<'a> {
        #[serde(borrow)]
        r#type: Str<'a>,
        #[serde(borrow)]
        object: &'a RawValue,
    }

    let (kind, object) = match format {
        Format::Json => serde_json::from_slice(frame).map(|it: JsonFrame<'_>| (it.r#type, Encoded::json(it.object)))?,
        Format::Protobuf => {
            let frame = WatchFrame::read(frame)?;
            (frame.r#type, Encoded::body(format, frame.object.raw)?)
        }
    };
    match &*kind {
        "ADDED" | "MODIFIED" => Ok(WatchEvent::Applied(object)),
        "DELETED" => Ok(WatchEvent::Deleted(object)),
        "BOOKMARK" => Ok(WatchEvent::Bookmark(object)),
        "ERROR" => Ok(WatchEvent::Error(object)),
        _ => Err(DecodeError::new("a watch event of an unknown type")),
    }
}
