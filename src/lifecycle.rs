//! The process's background work, and its end.

use std::{
    panic::AssertUnwindSafe,
    sync::{Arc, OnceLock},
};

use futures::FutureExt;
use tokio::runtime::{self, Handle};
use tokio_util::{sync::CancellationToken, task::TaskTracker};

/// The stack of each thread that runs tasks: as large as a main thread's. Only what is used takes memory.
pub const STACK_BYTES: usize = 8 << 20;

#[derive(Clone, Default)]
pub struct Lifecycle {
    shutdown: CancellationToken,
    tasks: TaskTracker,
    failure: Arc<OnceLock<String>>,
    /// Where work is spawned. `None` is the spawning task's own runtime.
    runtime: Option<Handle>,
}

impl Lifecycle {
    /// The same lifecycle, with a new thread for all work that is spawned through it.
    pub fn with_own_thread(&self, name: String) -> std::io::Result<Self> {
        let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
        let this = Self { runtime: Some(runtime.handle().clone()), ..self.clone() };
        let shared = self.clone();
        std::thread::Builder::new().name(name).stack_size(STACK_BYTES).spawn(move || {
            runtime.block_on(async {
                shared.stopping().await;
                shared.finished().await;
            });
            runtime.shutdown_background();
        })?;
        Ok(this)
    }

    /// Runs `work` until it ends or podherd shuts down.
    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) {
        let shutdown = self.shutdown.clone();
        self.spawn_graceful(shutdown.run_until_cancelled_owned(work).map(drop));
    }

    /// Runs `work`, which watches `stopping` itself and is given a moment to clean up.
    pub fn spawn_graceful(&self, work: impl Future<Output = ()> + Send + 'static) {
        let this = self.clone();
        let guarded = async move {
            // Serving on with a dead informer would pass stale states off as live.
            if AssertUnwindSafe(work).catch_unwind().await.is_err() {
                this.fail("a background task panicked".into());
            }
        };
        self.tasks.spawn_on(guarded, &self.runtime.clone().unwrap_or_else(Handle::current));
    }

    /// Completes once podherd is shutting down.
    pub fn stopping(&self) -> impl Future<Output = ()> + Send + use<> {
        self.shutdown.clone().cancelled_owned()
    }

    /// Runs `work`, or drops it and gives `None` once podherd is shutting down.
    pub async fn unless_stopping<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.shutdown.run_until_cancelled(work).await
    }

    pub fn is_stopping(&self) -> bool {
        self.shutdown.is_cancelled()
    }

    pub fn stop(&self) {
        self.shutdown.cancel();
    }

    /// Shuts down with an error.
    pub fn fail(&self, error: String) {
        self.failure.get_or_init(|| error);
        self.stop();
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure.get().map(String::as_str)
    }

    /// Completes once all work has ended.
    pub async fn finished(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}
