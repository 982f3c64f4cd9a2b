//! What a subscriber is sent: a response of either watch whose task or Job is already encoded, and its resume token.

use std::{fmt, str::FromStr, sync::Arc};

use bytes::{Buf, BufMut};
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, skip_field},
};

use crate::{
    api::{fields, watch_task_states_response::Event},
    model::packing::{field_length, start_field},
    work::Snapshot,
};

/// Large enough that gRPC's cost for a message no longer counts, and small enough for any client's limit.
const MAX_BATCH_BYTES: usize = 32 << 10;

#[derive(Debug)]
pub struct Frame {
    token: Token,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Snapshot(Arc<Snapshot>),
    Batch(Batch),
    Other(Box<Event>),
}

#[derive(Debug, Default)]
struct Batch {
    snapshots: Vec<Arc<Snapshot>>,
    encoded_len: usize,
}

impl Batch {
    fn push(&mut self, snapshot: Arc<Snapshot>) {
        self.encoded_len += field_length(fields::BATCH_ITEM, snapshot.encoded_len());
        self.snapshots.push(snapshot);
    }
}

impl Frame {
    pub fn snapshot(token: Token, snapshot: Arc<Snapshot>) -> Self {
        Self { token, body: Body::Snapshot(snapshot) }
    }

    pub fn event(token: Token, event: Event) -> Self {
        Self { token, body: Body::Other(event.into()) }
    }

    /// Joins the snapshots that follow each other into batches.
    pub fn join_into_batches(frames: &mut Vec<Self>) {
        frames.dedup_by(|next, frame| frame.take_in(next));
    }

    /// Takes over the next frame's snapshot and token, if that fits.
    fn take_in(&mut self, next: &Self) -> bool {
        let Body::Snapshot(snapshot) = &next.body else { return false };
        if self.encoded_len() + snapshot.encoded_len() > MAX_BATCH_BYTES {
            return false;
        }
        if let Body::Snapshot(first) = &self.body {
            let mut batch = Batch::default();
            batch.push(first.clone());
            self.body = Body::Batch(batch);
        }
        let Body::Batch(batch) = &mut self.body else { return false };
        batch.push(snapshot.clone());
        self.token = next.token;
        true
    }
}

fn put_snapshot(tag: u32, snapshot: &Snapshot, buffer: &mut impl BufMut) {
    start_field(tag, snapshot.encoded_len(), buffer);
    snapshot.encoded().iter().for_each(|piece| buffer.put_slice(piece));
}

impl Message for Frame {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        start_field(fields::RESUME_TOKEN, Token::LENGTH, buffer);
        buffer.put_slice(&self.token.to_bytes());
        match &self.body {
            Body::Snapshot(snapshot) => put_snapshot(fields::SNAPSHOT, snapshot, buffer),
            Body::Batch(batch) => {
                start_field(fields::BATCH, batch.encoded_len, buffer);
                batch.snapshots.iter().for_each(|snapshot| put_snapshot(fields::BATCH_ITEM, snapshot, buffer));
            }
            Body::Other(event) => event.encode(buffer),
        }
    }

    fn encoded_len(&self) -> usize {
        field_length(fields::RESUME_TOKEN, Token::LENGTH)
            + match &self.body {
                Body::Snapshot(snapshot) => field_length(fields::SNAPSHOT, snapshot.encoded_len()),
                Body::Batch(batch) => field_length(fields::BATCH, batch.encoded_len),
                Body::Other(event) => event.encoded_len(),
            }
    }

    /// Frames are only ever sent; clients decode the generated type.
    fn merge_field(
        &mut self,
        tag: u32,
        wire_type: WireType,
        buffer: &mut impl Buf,
        context: DecodeContext,
    ) -> Result<(), DecodeError> {
        skip_field(wire_type, tag, buffer, context)
    }

    fn clear(&mut self) {}
}

/// A position in one process's log, for one filter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Token {
    pub(super) epoch: u64,
    pub(super) filter: u32,
    /// The last change that was sent. `None` inside a snapshot, from where there is no resuming.
    pub(super) position: Option<u64>,
}

const PREFIX: &str = "p1.";
const NO_POSITION: u64 = u64::MAX;

impl Token {
    pub(super) const LENGTH: usize = PREFIX.len() + 40;

    /// Written for each message to each subscriber, so without allocation or `fmt`.
    pub(super) fn to_bytes(self) -> [u8; Self::LENGTH] {
        let mut text = [0; Self::LENGTH];
        let (prefix, digits) = text.split_at_mut(PREFIX.len());
        prefix.copy_from_slice(PREFIX.as_bytes());
        let position = self.position.unwrap_or(NO_POSITION).to_be_bytes();
        let bytes = self.epoch.to_be_bytes().into_iter().chain(self.filter.to_be_bytes()).chain(position);
        for (digit, nibble) in digits.iter_mut().zip(bytes.flat_map(|byte| [byte >> 4, byte & 15])) {
            *digit = b"0123456789abcdef"[usize::from(nibble)];
        }
        text
    }
}

impl fmt::Display for Token {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&String::from_utf8_lossy(&self.to_bytes()))
    }
}

impl FromStr for Token {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let parse = || {
            let digits = text.strip_prefix(PREFIX)?;
            if text.len() != Self::LENGTH || !digits.bytes().all(|digit| digit.is_ascii_hexdigit()) {
                return None;
            }
            Some(Self {
                epoch: u64::from_str_radix(&digits[..16], 16).ok()?,
                filter: u32::from_str_radix(&digits[16..24], 16).ok()?,
                position: Some(u64::from_str_radix(&digits[24..], 16).ok()?).filter(|it| *it != NO_POSITION),
            })
        };
        parse().ok_or("this is not a token that podherd issued; pass one unchanged, or none")
    }
}
