//! A call's one gRPC message, read a step at a time and not decoded.

use axum::body::Body;
use http_body_util::BodyExt;
use prost::encoding::{DecodeContext, decode_key, skip_field};
use tonic::Code;

use crate::error::{Error, Result};

/// A flag for compression, and the message's length.
const HEADER_BYTES: usize = 5;
/// The number of `cluster` in every request.
const CLUSTER_TAG: u32 = 1;

pub struct RawMessage {
    body: Body,
    /// With the header.
    bytes: Vec<u8>,
    has_ended: bool,
}

impl RawMessage {
    pub fn new(body: Body) -> Self {
        Self { body, bytes: Vec::new(), has_ended: false }
    }

    /// Whether this many of the message's bytes have been read.
    pub fn has(&self, count: usize) -> bool {
        self.bytes.len() >= HEADER_BYTES + count
    }

    /// Reads until it `has` this many, or the request ends.
    pub async fn read(&mut self, count: usize) -> Result<()> {
        self.read_at_least(HEADER_BYTES + count).await
    }

    async fn read_at_least(&mut self, count: usize) -> Result<()> {
        while self.bytes.len() < count && !self.has_ended {
            let frame = self.body.frame().await.transpose();
            match frame.map_err(|_| Error::new(Code::Cancelled, "REQUEST_BROKEN", "the request broke off"))? {
                Some(frame) => self.bytes.extend_from_slice(&frame.into_data().unwrap_or_default()),
                None => self.has_ended = true,
            }
        }
        Ok(())
    }

    /// The length that the message claims to have.
    pub async fn read_length(&mut self) -> Result<usize> {
        self.read_at_least(HEADER_BYTES).await?;
        let length = self.bytes.get(1..).and_then(<[u8]>::first_chunk).map_or(0, |bytes| u32::from_be_bytes(*bytes));
        Ok(length as usize)
    }

    /// Reads to the request's end, and keeps its first message.
    pub async fn read_rest(&mut self) -> Result<()> {
        let end = HEADER_BYTES + self.read_length().await?;
        self.bytes.reserve_exact(end.saturating_sub(self.bytes.len()));
        self.read_at_least(end + 1).await?;
        self.bytes.truncate(end);
        Ok(())
    }

    /// The cluster's name, as far as what has been read shows it.
    pub fn cluster(&self) -> &str {
        let mut field = self.fields().filter(|(tag, _)| *tag == CLUSTER_TAG).last().map_or(&[][..], |(_, field)| field);
        prost::decode_length_delimiter(&mut field).ok().and_then(|_| str::from_utf8(field).ok()).unwrap_or_default()
    }

    /// Each item of a list of strings counts as one.
    pub fn count_fields(&self) -> usize {
        self.fields().count()
    }

    pub fn into_body(self) -> Body {
        self.bytes.into()
    }

    /// Each field's number and what follows its key, up to the first that is cut off or malformed.
    fn fields(&self) -> impl Iterator<Item = (u32, &[u8])> {
        let mut rest = self.bytes.get(HEADER_BYTES..).unwrap_or_default();
        std::iter::from_fn(move || {
            let (tag, wire_type) = decode_key(&mut rest).ok()?;
            let field = rest;
            skip_field(wire_type, tag, &mut rest, DecodeContext::default()).ok()?;
            Some((tag, &field[..field.len() - rest.len()]))
        })
    }
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_reflect::DescriptorPool;

    use super::*;
    use crate::api::{self, ListTasksRequest};

    #[test]
    fn every_request_has_its_cluster_where_it_is_looked_for() {
        let pool = DescriptorPool::decode(api::DESCRIPTORS).unwrap();
        for method in pool.get_service_by_name("podherd.v1.PodLifecycleService").unwrap().methods() {
            assert_eq!(method.input().get_field(CLUSTER_TAG).unwrap().name(), "cluster", "{}", method.name());
        }
    }

    #[tokio::test]
    async fn a_message_that_is_cut_off_anywhere_shows_its_whole_fields() {
        let request = ListTasksRequest { cluster: "east".into(), keys: vec!["k".into(); 3], ..Default::default() };
        let whole = [vec![0, 0, 0, 0, request.encoded_len() as u8], request.encode_to_vec()].concat();
        let mut seen = Vec::new();
        for end in 0..=whole.len() {
            let mut message = RawMessage::new(whole[..end].to_vec().into());
            message.read_rest().await.unwrap();
            seen.push(format!("{} {}", message.cluster(), message.count_fields()));
        }
        seen.dedup();
        assert_eq!(seen, [" 0", "east 1", "east 2", "east 3", "east 4"]);
    }
}
