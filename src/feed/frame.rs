//! A `WatchTaskStatesResponse` whose task is already encoded.

use std::sync::Arc;

use bytes::{Buf, BufMut};
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, encode_key, encode_varint, encoded_len_varint, skip_field},
};

use super::Token;
use crate::{api::watch_task_states_response::Event, task::Snapshot};

const TOKEN_TAG: u32 = 1;
const TASK_TAG: u32 = 2;

#[derive(Debug)]
pub struct Frame {
    token: Token,
    body: Body,
}

#[derive(Debug)]
enum Body {
    Task(Arc<Snapshot>),
    Other(Box<Event>),
}

impl Frame {
    pub(super) fn task(token: Token, snapshot: Arc<Snapshot>) -> Self {
        Self { token, body: Body::Task(snapshot) }
    }

    pub fn event(token: Token, event: Event) -> Self {
        Self { token, body: Body::Other(event.into()) }
    }
}

fn put_field(tag: u32, bytes: &[u8], buffer: &mut impl BufMut) {
    encode_key(tag, WireType::LengthDelimited, buffer);
    encode_varint(bytes.len() as u64, buffer);
    buffer.put_slice(bytes);
}

fn field_length(length: usize) -> usize {
    1 + encoded_len_varint(length as u64) + length
}

impl Message for Frame {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        put_field(TOKEN_TAG, &self.token.to_bytes(), buffer);
        match &self.body {
            Body::Task(snapshot) => put_field(TASK_TAG, &snapshot.encoded(), buffer),
            Body::Other(event) => event.encode(buffer),
        }
    }

    fn encoded_len(&self) -> usize {
        field_length(Token::LENGTH)
            + match &self.body {
                Body::Task(snapshot) => field_length(snapshot.encoded_len()),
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
