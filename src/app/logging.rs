//! The server's log. Lines go through tracing-appender's bounded queue to a thread that writes them to standard error,
//! so that a reader who stalls costs lines and never blocks podherd.

use std::{
    backtrace::{Backtrace, BacktraceStatus},
    fmt,
    io::{self, IsTerminal, Write},
    sync::mpsc,
    thread,
    time::Duration,
};

use anyhow::Context;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric},
    metrics::{
        MetricType,
        counter::{ConstCounter, Counter},
    },
};
use serde_json::{Map, Value};
use tracing::level_filters::LevelFilter;
use tracing_appender::non_blocking::{ErrorCounter, NonBlocking, NonBlockingBuilder, WorkerGuard};
use tracing_subscriber::{Layer, filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use super::config::LogFormat;
use crate::{metrics, model::shorten};

/// Targets that are never logged: kube's own lines can quote whole response bodies, env values included.
const SILENCED: [&str; 2] = ["kube_client", "kube"];
/// The queue holds the audit lines of a large first list. Its slots, of 32 bytes each, are allocated at start.
const MAX_LINES: usize = 12 << 10;
/// A longer line is cut. In JSON its fields are, so that it still parses.
const MAX_LINE_BYTES: usize = 8 << 10;
const MAX_FIELD_BYTES: usize = 2 << 10;
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// The running log. Dropping it writes out what is queued, and waits a second for that at most.
pub struct ServerLog {
    queue: NonBlocking,
    dropped: DroppedLines,
    worker: Option<WorkerGuard>,
}

/// Sends `tracing`'s events and the messages of panics to the log. A process can do so once.
pub fn start(format: LogFormat, levels: Targets) -> anyhow::Result<ServerLog> {
    let log = ServerLog::new(io::stderr());
    metrics::register_collector(log.dropped.clone());

    let queue = log.queue.clone();
    let lines = tracing_subscriber::fmt::layer().with_writer(move || Cutting(queue.clone())).log_internal_errors(false);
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
            BacktraceStatus::Captured => push(&queue, &format!("podherd {panic}\n{backtrace}")),
            _ => push(&queue, &format!("podherd {panic}\n")),
        }
    }));
    Ok(log)
}

impl ServerLog {
    fn new(output: impl Write + Send + 'static) -> Self {
        let unwritten = Counter::default();
        let builder = NonBlockingBuilder::default().buffered_lines_limit(MAX_LINES).thread_name("log");
        let (queue, worker) = builder.finish(CountingFailures { output, failures: unwritten.clone() });
        let dropped = DroppedLines { overflowed: queue.error_counter(), unwritten };
        Self { queue, dropped, worker: Some(worker) }
    }

    /// Logs a line as it is, whatever the level and format.
    pub fn write_line(&self, line: &str) {
        push(&self.queue, &format!("{line}\n"));
    }
}

impl Drop for ServerLog {
    fn drop(&mut self) {
        // If the queue is full, the guard complains on standard output, which may be the same blocked pipe.
        let worker = self.worker.take();
        let (flushed, has_flushed) = mpsc::channel();
        let _ = thread::Builder::new().spawn(move || {
            drop(worker);
            flushed.send(())
        });
        let _ = has_flushed.recv_timeout(FLUSH_TIMEOUT);
    }
}

fn push(queue: &NonBlocking, text: &str) {
    // A full queue counts the line, and reports no error.
    let _ = queue.clone().write(text.as_bytes());
}

/// Bounds each line, whatever its fields quote. tracing-subscriber passes a whole line to one `write`.
struct Cutting<W>(W);

impl<W: Write> Write for Cutting<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if line.len() <= MAX_LINE_BYTES {
            return self.0.write(line);
        }
        self.0.write_all(cut(&String::from_utf8_lossy(line)).as_bytes()).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn cut(line: &str) -> String {
    let Ok(mut fields) = serde_json::from_str::<Map<String, Value>>(line) else {
        return format!("{}\n", shorten(line.trim_end(), MAX_LINE_BYTES));
    };
    for field in fields.values_mut() {
        if let Value::String(text) = field {
            *text = shorten(text, MAX_FIELD_BYTES).into_owned();
        }
    }
    format!("{}\n", Value::Object(fields))
}

/// tracing-appender passes each line to one `write_all`, and ignores its error.
struct CountingFailures<W> {
    output: W,
    failures: Counter,
}

impl<W: Write> Write for CountingFailures<W> {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.output.write_all(line).is_err() {
            self.failures.inc();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Debug)]
struct DroppedLines {
    overflowed: ErrorCounter,
    unwritten: Counter,
}

impl DroppedLines {
    fn count(&self) -> u64 {
        self.overflowed.dropped_lines() as u64 + self.unwritten.get()
    }
}

impl Collector for DroppedLines {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let help = "Log lines that could not be written.";
        let metric = encoder.encode_descriptor("log_dropped_lines", help, None, MetricType::Counter)?;
        ConstCounter::new(self.count()).encode(metric)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn an_unread_log_keeps_to_its_bound_and_counts_every_line_that_it_drops() {
        let (mut reader, writer) = io::pipe().unwrap();
        let (log, line) = (ServerLog::new(writer), "x".repeat(1023));
        for _ in 0..2 * MAX_LINES {
            log.write_line(&line);
        }
        let dropped = log.dropped.count() as usize;
        // It ends without its reader.
        drop(log);

        let mut written = String::new();
        reader.read_to_string(&mut written).unwrap();
        assert!(dropped > MAX_LINES / 2 && dropped <= MAX_LINES, "{dropped}");
        assert_eq!(written.lines().count() + dropped, 2 * MAX_LINES);
    }

    #[test]
    fn a_burst_of_ten_thousand_lines_is_kept_in_order() {
        let (reader, writer) = io::pipe().unwrap();
        let log = ServerLog::new(writer);
        let lines = Vec::from_iter((0..10_000).map(|number| format!("{number:0600}")));
        for line in &lines {
            log.write_line(line);
        }
        let reading = thread::spawn(|| io::read_to_string(reader).unwrap());
        drop(log);
        assert!(reading.join().unwrap().lines().eq(&lines));
    }

    #[test]
    fn a_long_line_is_cut_and_stays_one_line_of_its_format() {
        let written = |line: String| {
            let mut output = Cutting(Vec::new());
            output.write_all(format!("{line}\n").as_bytes()).unwrap();
            assert!(output.0.len() < MAX_LINE_BYTES + 8 && output.0.ends_with(b"\n"));
            String::from_utf8(output.0).unwrap()
        };
        let error = "é".repeat(1 << 20);
        assert!(written(format!("WARN failed error={error}")).starts_with("WARN failed error=é"));
        let json = written(serde_json::json!({"error": error, "node": "n1"}).to_string());
        assert_eq!(serde_json::from_str::<Value>(&json).unwrap()["node"], "n1");
    }

    #[test]
    fn a_line_that_cannot_be_written_counts_as_dropped() {
        let (_, writer) = io::pipe().unwrap();
        let mut output = CountingFailures { output: writer, failures: Counter::default() };
        output.write_all(b"one\n").unwrap();
        assert_eq!(output.failures.get(), 1);
    }
}
