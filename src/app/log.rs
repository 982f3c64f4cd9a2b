//! The server's log. Lines go through a bounded queue to a thread that writes them to standard error, so that a
//! reader who stalls costs lines and never blocks podherd.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    io::{self, IsTerminal, Write},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering},
    },
    thread::{self, Thread},
    time::Duration,
};

use anyhow::Context;
use prometheus_client::metrics::counter::Counter;
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::config::LogFormat;
use crate::metrics;

/// Targets that are never logged: kube's own lines can quote whole response bodies, env values included.
const SILENCED: [&str; 2] = ["kube_client", "kube"];
/// The queue holds the audit lines of a large first list. Its slots, of 32 bytes each, are allocated at start.
const MAX_LINES: usize = 12 << 10;
const MAX_BYTES: usize = 12 << 20;
/// The most that is gathered for one system call.
const BATCH_BYTES: usize = 64 << 10;
/// The writer's pause after it has emptied the queue, in which the next lines gather.
const PAUSE: Duration = Duration::from_millis(50);
/// This much in the queue ends the pause early.
const WAKE_BYTES: usize = 256 << 10;

/// The running log. Dropping it writes out what is queued, and waits a second for that at most.
pub struct Log {
    queue: Queue,
    _worker: WorkerGuard,
}

/// Sends `tracing`'s events and the messages of panics to the log. A process can do so once.
pub fn start(format: LogFormat, levels: Targets) -> anyhow::Result<Log> {
    let dropped = metrics::register("log_dropped_lines", "Log lines that could not be written", Counter::default());
    let log = Log::new(io::stderr(), dropped);

    let queue = log.queue.clone();
    let lines = tracing_subscriber::fmt::layer().with_writer(move || queue.clone()).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.with_ansi(io::stderr().is_terminal()).boxed(),
        LogFormat::Json => lines.json().flatten_event(true).boxed(),
    };
    let levels = levels.with_targets(SILENCED.map(|target| (target, LevelFilter::OFF)));
    tracing_subscriber::registry().with(lines).with(levels).try_init().context("cannot set up logging")?;

    // The default hook writes to standard error itself, and would block with it.
    let queue = log.queue.clone();
    std::panic::set_hook(Box::new(move |panic| {
        let backtrace = Backtrace::capture();
        match backtrace.status() {
            BacktraceStatus::Captured => queue.push(format!("podherd {panic}\n{backtrace}").as_bytes()),
            _ => queue.push(format!("podherd {panic}\n").as_bytes()),
        }
    }));
    Ok(log)
}

impl Log {
    fn new(output: impl Write + Send + 'static, dropped: Counter) -> Self {
        let usage = Arc::new(Usage { queued_bytes: AtomicUsize::new(0), dropped, writer: OnceLock::new() });
        let writer = BatchWriter { output, batch: Vec::new(), batch_lines: 0, usage: usage.clone() };
        // The spare slot is for the guard's message to stop. Where that does not fit, the guard prints to
        // standard output, which may be the same blocked pipe.
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_LINES + 1).thread_name("log");
        let (sender, worker) = builder.finish(writer);
        Self { queue: Queue { sender, usage }, _worker: worker }
    }

    /// Logs a line as it is, whatever the level and format.
    pub fn write_line(&self, line: &str) {
        self.queue.push(format!("{line}\n").as_bytes());
    }
}

/// What both ends of the queue share.
struct Usage {
    queued_bytes: AtomicUsize,
    dropped: Counter,
    /// Set at its first pause.
    writer: OnceLock<Thread>,
}

/// What a line counts against `MAX_BYTES`. Short ones count for more, so that one bound also keeps to `MAX_LINES`.
fn weight(line: &[u8]) -> usize {
    line.len().max(MAX_BYTES / MAX_LINES)
}

/// The sending end. Each `write` is one line.
#[derive(Clone)]
struct Queue {
    sender: NonBlocking,
    usage: Arc<Usage>,
}

impl Queue {
    /// Queues the line, or drops and counts it if the queue is full.
    fn push(&self, line: &[u8]) {
        let weight = weight(line);
        let queued = self.usage.queued_bytes.fetch_add(weight, Ordering::AcqRel) + weight;
        if queued > MAX_BYTES {
            self.usage.queued_bytes.fetch_sub(weight, Ordering::AcqRel);
            self.usage.dropped.inc();
            return;
        }
        // A lossy sender reports no error.
        let _ = self.sender.clone().write(line);
        if queued >= WAKE_BYTES
            && let Some(writer) = self.usage.writer.get()
        {
            writer.unpark();
        }
    }
}

impl Write for Queue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.push(line);
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// The receiving end, on the log's thread. It gets each line in one `write`, and a `flush` when the queue is empty.
struct BatchWriter<W> {
    output: W,
    batch: Vec<u8>,
    batch_lines: u64,
    usage: Arc<Usage>,
}

impl<W: Write> BatchWriter<W> {
    /// Writes the batch, or counts its lines as dropped: there is nowhere to report the error.
    fn write_batch(&mut self) {
        if self.output.write_all(&self.batch).is_err() {
            self.usage.dropped.inc_by(self.batch_lines);
        }
        self.batch.clear();
        self.batch_lines = 0;
    }
}

impl<W: Write> Write for BatchWriter<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        self.usage.queued_bytes.fetch_sub(weight(line), Ordering::AcqRel);
        self.batch.extend_from_slice(line);
        self.batch_lines += 1;
        if self.batch.len() >= BATCH_BYTES {
            self.write_batch();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        if !self.batch.is_empty() {
            self.write_batch();
            self.usage.writer.get_or_init(thread::current);
            thread::park_timeout(PAUSE);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    /// A log whose every write blocks until the test receives it.
    fn log() -> (Log, mpsc::Receiver<Vec<u8>>, Counter) {
        struct Output(mpsc::SyncSender<Vec<u8>>);
        impl Write for Output {
            fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
                self.0.send(bytes.into()).map(|()| bytes.len()).map_err(io::Error::other)
            }
            fn flush(&mut self) -> io::Result<()> {
                Ok(())
            }
        }
        let (output, writes) = mpsc::sync_channel(0);
        let dropped = Counter::default();
        (Log::new(Output(output), dropped.clone()), writes, dropped)
    }

    /// Ends the log, and returns its remaining writes.
    fn finish(log: Log, writes: mpsc::Receiver<Vec<u8>>) -> Vec<Vec<u8>> {
        let reader = thread::spawn(move || writes.iter().collect());
        drop(log);
        reader.join().unwrap()
    }

    #[test]
    fn a_burst_of_ten_thousand_lines_is_kept_in_order_and_shares_its_writes() {
        let (log, writes, dropped) = log();
        let lines = Vec::from_iter((0..10_000).map(|number| format!("{number:0600}")));
        for line in &lines {
            log.write_line(line);
        }
        let writes = finish(log, writes);
        assert_eq!(dropped.get(), 0);
        assert!(writes.len() < 100, "{} writes", writes.len());
        assert!(String::from_utf8(writes.concat()).unwrap().lines().eq(&lines));
    }

    #[test]
    fn an_unread_log_keeps_to_its_bounds_and_counts_every_line_that_it_drops() {
        for (length, count) in [(100, 2 * MAX_LINES), (8 << 10, 3_000)] {
            let (log, writes, dropped) = log();
            for _ in 0..count {
                log.write_line(&"x".repeat(length - 1));
            }
            let written = finish(log, writes).concat().len();
            assert!(written <= MAX_BYTES.min(MAX_LINES * length) + BATCH_BYTES + length);
            assert_eq!(written / length + dropped.get() as usize, count);
        }
    }

    #[test]
    fn a_log_that_was_full_takes_lines_again_once_it_is_read() {
        let (log, writes, dropped) = log();
        while dropped.get() == 0 {
            log.write_line(&"x".repeat(1000));
        }
        writes.recv().unwrap();
        writes.recv().unwrap();
        log.write_line("again");
        assert!(finish(log, writes).concat().ends_with(b"again\n"));
    }

    #[test]
    fn a_full_log_ends_without_its_reader() {
        let (log, _unread, dropped) = log();
        while dropped.get() == 0 {
            log.write_line("x");
        }
        let began = std::time::Instant::now();
        drop(log);
        assert!(began.elapsed() < Duration::from_secs(10));
    }

    #[test]
    fn lines_that_cannot_be_written_count_as_dropped() {
        let (log, writes, dropped) = log();
        drop(writes);
        log.write_line("one");
        log.write_line("two");
        drop(log);
        assert_eq!(dropped.get(), 2);
    }
}
