//! Compresses the many small records that podherd keeps and seldom reads.
//!
//! One record is too short to compress by itself. But it differs little from others of its group, such as the tasks of
//! one namespace and profile, so one of those serves as the dictionary.

use std::sync::Arc;

use foldhash::HashMap;
use lz4_flex::block::{compress_with_dict, decompress_with_dict};

use super::Text;

/// A sample is replaced after this many uses, since workloads and their timestamps drift.
const SAMPLE_USES: usize = 256;
const MAX_SAMPLE_BYTES: usize = 4 << 10;
/// Past this many groups, all get new samples.
const MAX_SAMPLES: usize = 4096;

#[derive(Clone, Debug)]
pub struct Compressed {
    bytes: Box<[u8]>,
    sample: Arc<Sample>,
    original_len: usize,
}

/// The beginning of an earlier record.
#[derive(Debug)]
struct Sample(Box<[u8]>);

impl Sample {
    fn dictionary(&self, known: &[&str]) -> Vec<u8> {
        let mut dictionary = Vec::with_capacity(self.0.len() + known.iter().map(|text| text.len()).sum::<usize>());
        dictionary.extend_from_slice(&self.0);
        known.iter().for_each(|text| dictionary.extend_from_slice(text.as_bytes()));
        dictionary
    }
}

impl Compressed {
    pub fn original_len(&self) -> usize {
        self.original_len
    }

    /// Takes the same `known` texts as `compress` did.
    pub fn decompress(&self, known: &[&str]) -> Vec<u8> {
        // These bytes were compressed here, with the same dictionary, so they decompress.
        decompress_with_dict(&self.bytes, self.original_len, &self.sample.dictionary(known)).unwrap_or_default()
    }
}

/// Has a sample for each group, and counts its uses.
#[derive(Default)]
pub struct Compressor(HashMap<[Text; 2], (Arc<Sample>, usize)>);

impl Compressor {
    /// `known` are texts that the record repeats, and that its holder keeps anyway.
    pub fn compress(&mut self, group: [&Text; 2], record: &[u8], known: &[&str]) -> Compressed {
        let sample = self.sample_for(group.map(Text::clone), record);
        // The bytes are copied, since a `Vec` has spare room.
        let bytes = compress_with_dict(record, &sample.dictionary(known)).as_slice().into();
        Compressed { bytes, sample, original_len: record.len() }
    }

    fn sample_for(&mut self, group: [Text; 2], record: &[u8]) -> Arc<Sample> {
        if let Some((sample, uses @ ..SAMPLE_USES)) = self.0.get_mut(&group) {
            *uses += 1;
            return sample.clone();
        }
        if self.0.len() >= MAX_SAMPLES {
            self.0.clear();
        }
        let sample = Arc::new(Sample(record[..record.len().min(MAX_SAMPLE_BYTES)].into()));
        self.0.insert(group, (sample.clone(), 1));
        sample
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_record_reads_back_the_same_whatever_its_sample_was() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |longest| String::from_iter((0..random.usize(..longest)).map(|_| random.char('a'..='c')));
        let mut compressor = Compressor::default();
        for round in 0..3 * SAMPLE_USES {
            let name = text(70);
            let record = text([200_000, 1, 600][(round % 100).min(2)]);
            let compressed = compressor.compress([&"batch".into(), &"job".into()], record.as_bytes(), &[&name]);
            assert_eq!(compressed.decompress(&[&name]), record.as_bytes());
        }
    }
}
