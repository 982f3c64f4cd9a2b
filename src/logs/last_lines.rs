//! The end of a log, in bounded memory, and which of two reads of it to keep.

use crate::store::LogTail;

/// Whether a new read of a log should replace the tail that was kept. `is_whole` if it did not break off.
pub fn is_better(new: &LogTail, is_whole: bool, kept: &LogTail) -> bool {
    if kept.data.is_empty() {
        return true;
    }
    // An earlier read can have the previous run too, which the kubelet forgets once this one has ended.
    if kept.container == new.container && kept.data.ends_with(&new.data) {
        return false;
    }
    // A read that broke off must hold all that was kept, since the other may have got further.
    is_whole || new.data.ends_with(&kept.data)
}

/// The last `count` lines. One that is cut off at the end counts too.
pub fn last_lines(log: &[u8], count: usize) -> &[u8] {
    let without_final_newline = log.strip_suffix(b"\n").unwrap_or(log);
    let Some(skipped) = count.checked_sub(1) else { return &[] };
    let start = memchr::memrchr_iter(b'\n', without_final_newline).nth(skipped).map_or(0, |newline| newline + 1);
    &log[start..]
}

pub struct LastLines {
    max_lines: usize,
    max_bytes: usize,
    buffer: Vec<u8>,
    pub bytes_read: usize,
}

impl LastLines {
    pub fn new(max_lines: usize, max_bytes: usize) -> Self {
        Self { max_lines, max_bytes, buffer: Vec::new(), bytes_read: 0 }
    }

    pub fn push(&mut self, chunk: &[u8]) {
        self.bytes_read += chunk.len();
        self.buffer.extend_from_slice(chunk);
        // One byte more shows whether the first line is whole.
        let excess = self.buffer.len().saturating_sub(self.max_bytes + 1);
        if excess > self.max_bytes {
            self.buffer.drain(..excess);
        }
    }

    /// The whole lines that fit, or else the end of the last one. Also says whether anything was left out.
    pub fn finish(self) -> (Vec<u8>, bool) {
        let mut end = last_lines(&self.buffer, self.max_lines);
        if end.len() > self.max_bytes {
            let with_previous_byte = &end[end.len() - self.max_bytes - 1..];
            let next_line = memchr::memchr(b'\n', &with_previous_byte[..self.max_bytes]).unwrap_or(0) + 1;
            end = &with_previous_byte[next_line..];
        }
        (end.to_vec(), end.len() < self.bytes_read)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_new_read_replaces_the_kept_tail_only_if_it_has_more() {
        let tail = |text: &str| LogTail { data: text.into(), ..LogTail::default() };
        for (kept, new, is_whole, expected) in [
            ("", "", false, true),
            ("crash\nstop\n", "stop\n", true, false),
            ("one\n", "one\ntwo\n", true, true),
            ("one\ntwo\n", "one\n", false, false),
            ("two\n", "one\ntwo\n", false, true),
        ] {
            assert_eq!(is_better(&tail(new), is_whole, &tail(kept)), expected, "{new:?} after {kept:?}");
        }
    }

    #[test]
    fn the_end_is_the_same_however_the_log_arrives() {
        for (log, max_lines, max_bytes, expected) in [
            ("one\ntwo\nthree\n", 2, 100, "two\nthree\n"),
            ("one\ntwo\nthree", 2, 100, "two\nthree"),
            ("one\ntwo\nthree\n", 9, 10, "two\nthree\n"),
            ("one\ntwo\nthree\n", 9, 9, "three\n"),
            ("one\ntwo\nthree\n", 9, 3, "ee\n"),
            ("one\n\n\n", 2, 100, "\n\n"),
            ("one\n", 1, 4, "one\n"),
            ("", 1, 1, ""),
        ] {
            for chunk_size in 1..=log.len().max(1) {
                let mut lines = LastLines::new(max_lines, max_bytes);
                log.as_bytes().chunks(chunk_size).for_each(|chunk| lines.push(chunk));
                assert_eq!(lines.finish(), (expected.into(), expected != log), "{log:?} in pieces of {chunk_size}");
            }
        }
    }
}
