//! Where log lines go.

use std::{
    cell::RefCell,
    io::{self, BufWriter, Stderr, Write},
};

thread_local!(static BULK: RefCell<Option<BufWriter<Stderr>>> = const { RefCell::new(None) });

/// Standard error. A line is written at once, unless its thread is inside `in_bulk`.
pub struct Writer;

impl Write for Writer {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        BULK.with_borrow_mut(|bulk| match bulk {
            Some(buffer) => buffer.write_all(line),
            None => io::stderr().write_all(line),
        })?;
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Lets the lines that `work` logs share their system calls. All are written when it returns or panics.
pub fn in_bulk(work: impl FnOnce()) {
    struct Flush;
    impl Drop for Flush {
        fn drop(&mut self) {
            drop(BULK.take());
        }
    }

    let _flush = Flush;
    BULK.set(Some(BufWriter::with_capacity(64 << 10, io::stderr())));
    work();
}
