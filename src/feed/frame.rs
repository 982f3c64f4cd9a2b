//! A `WatchTaskStatesResponse` whose task is already encoded.
//!
//! It also serves as a `WatchJobStatesResponse`, whose fields have the same numbers and layout.

use std::sync::Arc;

use bytes::{Buf, BufMut};
use prost::{
    DecodeError, Message,
    encoding::{DecodeContext, WireType, skip_field},
};

use super::Token;
use crate::{
    api::watch_task_states_response::Event,
    model::packing::{field_length, start_field},
    task::Snapshot,
};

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

fn put_field(tag: u32, pieces: &[&[u8]], buffer: &mut impl BufMut) {
    start_field(tag, pieces.iter().map(|piece| piece.len()).sum(), buffer);
    pieces.iter().for_each(|piece| buffer.put_slice(piece));
}

impl Message for Frame {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        put_field(TOKEN_TAG, &[&self.token.to_bytes()], buffer);
        match &self.body {
            Body::Task(snapshot) => put_field(TASK_TAG, &snapshot.encoded(), buffer),
            Body::Other(event) => event.encode(buffer),
        }
    }

    fn encoded_len(&self) -> usize {
        field_length(TOKEN_TAG, Token::LENGTH)
            + match &self.body {
                Body::Task(snapshot) => field_length(TASK_TAG, snapshot.encoded_len()),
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
