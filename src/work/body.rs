//! The bytes of a snapshot's message: as they are sent, or compressed once the task or the Job is only retained.
//!
//! One message is too short to compress by itself. But it differs little from its neighbours in the same namespace and
//! profile, so one of those serves as the dictionary.

use std::{borrow::Cow, sync::Arc};

use foldhash::HashMap;
use lz4_flex::block::{compress_with_dict, decompress_with_dict};

use crate::model::{Pairs, Text};

/// A sample is replaced after this many uses, since workloads and their timestamps drift.
const SAMPLE_USES: usize = 256;
const MAX_SAMPLE_BYTES: usize = 4 << 10;
/// Past this many namespaces and profiles, all get new samples.
const MAX_SAMPLES: usize = 4096;

/// The snapshot's UID, name and key. It has them anyway, and the message repeats them.
pub(super) type Names<'a> = [&'a str; 3];

#[derive(Clone, Debug)]
pub(super) enum Body {
    /// The labels are as large as all the rest, so they stay apart, and the pod and other versions share them.
    Plain {
        without_labels: Box<[u8]>,
        labels: Pairs,
    },
    Compressed {
        bytes: Box<[u8]>,
        sample: Arc<Sample>,
        length: u32,
        labels_length: u32,
    },
}

/// The beginning of an earlier message.
#[derive(Debug)]
pub(super) struct Sample(Box<[u8]>);

impl Sample {
    fn dictionary(&self, [uid, name, key]: Names<'_>) -> Vec<u8> {
        [&*self.0, uid.as_bytes(), name.as_bytes(), key.as_bytes()].concat()
    }
}

impl Body {
    /// The whole message, in two pieces.
    pub fn pieces(&self, names: Names<'_>) -> [Cow<'_, [u8]>; 2] {
        match self {
            Self::Plain { without_labels, labels } => [Cow::Borrowed(without_labels), labels.encoded().into()],
            Self::Compressed { .. } => [self.decompress(names).into(), Cow::default()],
        }
    }

    pub fn without_labels(&self, names: Names<'_>) -> Cow<'_, [u8]> {
        match self {
            Self::Plain { without_labels, .. } => Cow::Borrowed(without_labels),
            Self::Compressed { .. } => {
                let mut message = self.decompress(names);
                message.truncate(self.len() - self.labels_len());
                message.into()
            }
        }
    }

    pub fn labels(&self, names: Names<'_>) -> Cow<'_, Pairs> {
        match self {
            Self::Plain { labels, .. } => Cow::Borrowed(labels),
            Self::Compressed { .. } => {
                let message = self.decompress(names);
                Cow::Owned(Pairs::from_encoded(message.get(self.len() - self.labels_len()..).unwrap_or_default()))
            }
        }
    }

    /// The length of the whole message.
    pub fn len(&self) -> usize {
        match self {
            Self::Plain { without_labels, labels } => without_labels.len() + labels.encoded().len(),
            Self::Compressed { length, .. } => *length as usize,
        }
    }

    pub fn labels_len(&self) -> usize {
        match self {
            Self::Plain { labels, .. } => labels.encoded().len(),
            Self::Compressed { labels_length, .. } => *labels_length as usize,
        }
    }

    fn decompress(&self, names: Names<'_>) -> Vec<u8> {
        let Self::Compressed { bytes, sample, .. } = self else { return self.pieces(names).concat() };
        // These bytes were compressed here, with the same dictionary, so they decompress.
        decompress_with_dict(bytes, self.len(), &sample.dictionary(names)).unwrap_or_default()
    }
}

/// Has a sample for each namespace and profile, and counts its uses.
#[derive(Default)]
pub(super) struct Compressor(HashMap<(Text, Text), (Arc<Sample>, usize)>);

impl Compressor {
    pub fn compress(&mut self, body: &Body, names: Names<'_>, namespace: &Text, profile: &Text) -> Body {
        let message = body.decompress(names);
        let (Ok(length), Ok(labels_length)) = (message.len().try_into(), body.labels_len().try_into()) else {
            return body.clone();
        };
        let sample = self.sample_for((namespace.clone(), profile.clone()), &message);
        // The bytes are copied, since a `Vec` has spare room.
        let bytes = compress_with_dict(&message, &sample.dictionary(names)).as_slice().into();
        Body::Compressed { bytes, sample, length, labels_length }
    }

    fn sample_for(&mut self, group: (Text, Text), message: &[u8]) -> Arc<Sample> {
        if let Some((sample, uses @ ..SAMPLE_USES)) = self.0.get_mut(&group) {
            *uses += 1;
            return sample.clone();
        }
        if self.0.len() >= MAX_SAMPLES {
            self.0.clear();
        }
        let sample = Arc::new(Sample(message[..message.len().min(MAX_SAMPLE_BYTES)].into()));
        self.0.insert(group, (sample.clone(), 1));
        sample
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_message_reads_back_the_same_whatever_its_sample_was() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |longest| String::from_iter((0..random.usize(..longest)).map(|_| random.char('a'..='c')));
        let mut compressor = Compressor::default();
        for round in 0..3 * SAMPLE_USES {
            let longest = if round % 100 == 0 { 200_000 } else { 600 };
            let (name, value, rest) = (text(70), text(longest), text(longest));
            let names = ["uid", &*name, ""];
            let labels = Pairs::from_iter((round % 3 > 0).then_some(("key", &*value)));
            let plain = Body::Plain { without_labels: rest.as_bytes().into(), labels: labels.clone() };

            let compressed = compressor.compress(&plain, names, &"batch".into(), &"job".into());

            assert!(matches!(compressed, Body::Compressed { .. }));
            assert_eq!(compressed.pieces(names).concat(), plain.pieces(names).concat());
            assert_eq!((&*compressed.without_labels(names), &*compressed.labels(names)), (rest.as_bytes(), &labels));
        }
    }
}
