//! Reading the logs that the engine asks for, and storing their last lines.
//!
//! Every replica does this for itself, so it needs no leader and survives the loss of one.

use std::{
    collections::HashMap,
    num::{NonZeroU16, NonZeroUsize},
    sync::{Arc, LazyLock, Once},
    time::Duration,
};

use parking_lot::Mutex;
use prometheus_client::metrics::{counter::Counter, family::Family};
use serde::Deserialize;
use tokio::sync::{Semaphore, watch};

use super::last_lines::{LastLines, is_better};
use crate::{
    cluster::{Api, ApiError, LogOptions},
    lifecycle::Lifecycle,
    metrics,
    model::{Text, Uid, time::Period},
    runner::{TailReceipt, TailRequests, View},
    store::{LogTail, TailLimits},
    task::{TailRequest, TailTiming},
};

/// A tail travels in one message.
const MAX_TAIL_BYTES: usize = 1 << 20;
const READ_TIME: Duration = Duration::from_secs(10);
/// For a container that is being stopped. One that takes longer is read again when it has exited.
const FOLLOW_TIME: Duration = Duration::from_secs(600);
/// Lines can be of any length, and a container can write fast until it is killed.
const MAX_BYTES_READ: usize = 64 << 20;
const MAX_PENDING: usize = 10_000;
/// While the store is down, tails wait for it for this long, and up to this many bytes together.
const STORE_WAIT: Duration = Duration::from_secs(600);
const MAX_WAITING_BYTES: usize = 32 << 20;
const RETRY_AFTER: Duration = Duration::from_secs(2);

static TAILS: LazyLock<Family<[(&str, &str); 1], Counter>> =
    LazyLock::new(|| metrics::register("log_tails", "Reads of a log in order to keep its end", Family::default()));

fn count(result: &'static str, times: u64) {
    TAILS.get_or_create(&[("result", result)]).inc_by(times);
}

/// The `logs` section of the configuration.
#[derive(Clone, Debug, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LogsConfig {
    pub keep_tail: bool,
    pub tail_lines: NonZeroU16,
    pub tail_bytes: NonZeroUsize,
    /// Of all tails together.
    pub max_bytes: u64,
    pub max_age: Period,
    /// The longest that a verdict waits for its log.
    pub max_delay: Period,
    pub concurrency: NonZeroU16,
}

impl Default for LogsConfig {
    fn default() -> Self {
        Self {
            keep_tail: false,
            tail_lines: const { NonZeroU16::new(200).unwrap() },
            tail_bytes: const { NonZeroUsize::new(16 << 10).unwrap() },
            max_bytes: 64 << 20,
            max_age: Period::secs(7 * 24 * 3600),
            max_delay: Period::secs(1),
            concurrency: const { NonZeroU16::new(32).unwrap() },
        }
    }
}

impl LogsConfig {
    pub fn check(&self) -> Result<(), String> {
        if self.tail_bytes.get() > MAX_TAIL_BYTES {
            return Err(format!("tail_bytes can be at most {MAX_TAIL_BYTES}"));
        }
        if self.keep_tail && self.max_bytes < 2 * self.tail_bytes.get() as u64 {
            return Err("max_bytes must be at least twice tail_bytes, or no tail would stay".into());
        }
        if self.keep_tail && self.max_age.0.is_zero() {
            return Err("max_age is zero, so no tail would stay".into());
        }
        Ok(())
    }

    pub fn limits(&self) -> TailLimits {
        TailLimits { age: self.max_age.0, max_bytes: self.max_bytes }
    }
}

/// How many reads are under way or waiting, for each task.
#[derive(Clone, Default)]
pub struct PendingTails(watch::Sender<HashMap<Uid, usize>>);

impl PendingTails {
    pub(super) async fn until_none_for(&self, uid: &str) {
        // `self` has the sender, so this can't fail.
        let _ = self.0.subscribe().wait_for(|pending| !pending.contains_key(uid)).await;
    }

    fn add(&self, uid: &Uid) {
        self.0.send_modify(|pending| *pending.entry(uid.clone()).or_default() += 1);
    }

    fn remove(&self, uid: &Uid) {
        self.0.send_modify(|pending| match pending.get_mut(uid) {
            Some(reads @ 2..) => *reads -= 1,
            _ => drop(pending.remove(uid)),
        });
    }
}

/// How many reads of each timing may run at once. They are apart, so that those which can wait hold up no others.
struct Slots {
    now: Semaphore,
    later: Semaphore,
    follow: Semaphore,
}

impl Slots {
    fn new(concurrency: usize) -> Self {
        Self {
            now: Semaphore::new(concurrency),
            later: Semaphore::new(concurrency.div_ceil(8)),
            // These mostly sit idle, for a grace period each.
            follow: Semaphore::new(concurrency * 8),
        }
    }

    fn of(&self, timing: TailTiming) -> &Semaphore {
        match timing {
            TailTiming::Now => &self.now,
            TailTiming::Later => &self.later,
            TailTiming::Follow => &self.follow,
        }
    }
}

/// The reads that are under way or waiting. One namespace gets at most half of the queue and of the slots.
#[derive(Default)]
struct ReadQueue {
    length: usize,
    namespaces: HashMap<Text, NamespaceReads>,
}

struct NamespaceReads {
    length: usize,
    slots: Arc<Slots>,
}

impl ReadQueue {
    /// Adds a read, and returns its namespace's slots. `None` if there is no room.
    fn enter(&mut self, request: &TailRequest, concurrency: usize) -> Option<Arc<Slots>> {
        let room = if request.timing == TailTiming::Later { MAX_PENDING / 2 } else { MAX_PENDING };
        if self.length >= room {
            return None;
        }
        let first = || NamespaceReads { length: 0, slots: Arc::new(Slots::new(concurrency.div_ceil(2))) };
        let reads = self.namespaces.entry(request.namespace.clone()).or_insert_with(first);
        if reads.length >= room / 2 {
            return None;
        }
        reads.length += 1;
        self.length += 1;
        Some(reads.slots.clone())
    }

    fn leave(&mut self, request: &TailRequest) {
        self.length -= 1;
        match self.namespaces.get_mut(&request.namespace) {
            Some(reads) if reads.length > 1 => reads.length -= 1,
            _ => drop(self.namespaces.remove(&request.namespace)),
        }
    }
}

pub struct TailKeeper {
    view: View,
    api: Api,
    config: LogsConfig,
    queue: Mutex<ReadQueue>,
    slots: Slots,
    pending: PendingTails,
    waiting_bytes: Semaphore,
}

impl TailKeeper {
    pub fn new(view: View, api: Api, config: &LogsConfig, pending: PendingTails) -> Self {
        for result in ["kept", "unreadable", "unstored", "skipped"] {
            count(result, 0);
        }
        Self {
            view,
            api,
            config: config.clone(),
            queue: Mutex::default(),
            slots: Slots::new(config.concurrency.get().into()),
            pending,
            waiting_bytes: Semaphore::new(MAX_WAITING_BYTES),
        }
    }

    /// Takes each request at once, and skips those that the queue has no room for.
    pub async fn run(self, mut requests: TailRequests, lifecycle: Lifecycle) {
        let keeper = Arc::new(self);
        while let Some(receipt) = requests.next().await {
            let Some(share) = keeper.queue.lock().enter(&receipt.request, keeper.config.concurrency.get().into())
            else {
                count("skipped", 1);
                receipt.finish();
                continue;
            };
            let keeper = keeper.clone();
            keeper.pending.add(&receipt.request.uid);
            lifecycle.spawn(async move {
                keeper.keep(&receipt, &share).await;
                keeper.pending.remove(&receipt.request.uid);
                keeper.queue.lock().leave(&receipt.request);
                receipt.finish();
            });
        }
    }

    async fn keep(&self, receipt: &TailReceipt, share: &Slots) {
        let request = &receipt.request;
        let namespace_slot = share.of(request.timing).acquire().await;
        let slot = self.slots.of(request.timing).acquire().await;
        let (tail, is_whole) = self.read(request).await;

        // A task that was being stopped can turn out to have succeeded, or not to have been needed.
        let task = self.view.task(&request.uid).map(|task| task.task_without_labels());
        if task.is_some_and(|task| task.state().is_terminal() && !task.state().is_failure(task.fault())) {
            return;
        }
        if let Ok(Some(kept)) = self.view.kept_tail(&request.uid).await
            && !is_better(&tail, is_whole, &kept)
        {
            return;
        }
        let is_unreadable = !is_whole && tail.data.is_empty();
        let mut result = receipt.keep(tail.clone()).await;
        drop(slot);
        drop(namespace_slot);
        if result.is_err() && self.store_later(receipt, &tail).await {
            result = Ok(());
        }
        match result {
            Ok(()) => count(if is_unreadable { "unreadable" } else { "kept" }, 1),
            Err(error) => {
                count("unstored", 1);
                tracing::warn!(
                    cluster = self.view.name(),
                    uid = &*request.uid,
                    error = error.to_string(),
                    "cannot keep a log"
                );
            }
        }
    }

    /// Returns whether the store came back in time.
    async fn store_later(&self, receipt: &TailReceipt, tail: &LogTail) -> bool {
        let Ok(_room) = self.waiting_bytes.try_acquire_many(tail.data.len() as u32) else { return false };
        let trying = async {
            loop {
                tokio::time::sleep(RETRY_AFTER).await;
                if receipt.keep(tail.clone()).await.is_ok() {
                    break;
                }
            }
        };
        tokio::time::timeout(STORE_WAIT, trying).await.is_ok()
    }

    /// The log's last lines, and whether it was read to its end.
    async fn read(&self, request: &TailRequest) -> (LogTail, bool) {
        let mut lines = LastLines::new(self.config.tail_lines.get().into(), self.config.tail_bytes.get());
        let time = if request.timing == TailTiming::Follow { FOLLOW_TIME } else { READ_TIME };
        let has_previous = request.with_previous
            && tokio::time::timeout(READ_TIME, self.read_into(&mut lines, request, true)).await == Ok(Ok(()));
        let result = tokio::time::timeout(time, self.read_into(&mut lines, request, false)).await;
        let problem = result.unwrap_or_else(|_| Err("the kubelet did not send it in time".into())).err();
        let (data, is_cut) = lines.finish();
        let note = match &problem {
            Some(problem) if data.is_empty() => problem.clone(),
            Some(problem) => format!("its last lines may be missing: {problem}"),
            None if is_cut => "only its last lines were kept".into(),
            None if has_previous => "it begins with the run before the last restart".into(),
            None => String::new(),
        };
        let is_whole = problem.is_none() && has_previous == request.with_previous;
        (LogTail { container: request.container.to_string(), data, note }, is_whole)
    }

    async fn read_into(&self, lines: &mut LastLines, request: &TailRequest, previous: bool) -> Result<(), String> {
        static FORBIDDEN: Once = Once::new();
        let describe = |error: ApiError| {
            if error.is_forbidden() {
                FORBIDDEN.call_once(|| tracing::warn!(error = error.to_string(), "logs.keep_tail needs get pods/log"));
            }
            if error.is_not_found() { "the pod or its node was gone".into() } else { error.to_string() }
        };

        // Logs go by the pod's name, which another may have taken.
        let holder =
            self.view.cache().pods.named(&request.namespace, &request.pod_name).map(|pod| pod.meta.uid.clone());
        if holder.is_some_and(|uid| uid != request.uid) {
            return Err("the pod was gone before podherd could read it".into());
        }
        let options = LogOptions {
            container: &request.container,
            // One more shows whether there were others.
            tail_lines: Some(i64::from(self.config.tail_lines.get()) + 1),
            follow: request.timing == TailTiming::Follow && !previous,
            previous,
        };
        let mut log = self.api.open_log(&request.namespace, &request.pod_name, &options).await.map_err(describe)?;
        while let Some(chunk) = log.next().await.map_err(describe)? {
            lines.push(&chunk);
            if lines.bytes_read > MAX_BYTES_READ {
                return Err(format!("podherd stopped reading after {} MiB", MAX_BYTES_READ >> 20));
            }
        }
        Ok(())
    }
}
