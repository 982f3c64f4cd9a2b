//! The handle through which the engine asks for logs to be kept.

use std::sync::Arc;

use tokio::sync::mpsc;

use super::step::Runner;
use crate::{
    store::{LogTail, StoreError},
    task::TailRequest,
};

pub struct TailRequests {
    runner: Arc<Runner>,
    receiver: mpsc::UnboundedReceiver<TailRequest>,
}

/// One request. A verdict may wait for it, until `finish` is called or the wait is over.
pub struct TailReceipt {
    runner: Arc<Runner>,
    pub request: TailRequest,
}

impl TailRequests {
    pub(super) fn new(runner: Arc<Runner>, receiver: mpsc::UnboundedReceiver<TailRequest>) -> Self {
        Self { runner, receiver }
    }

    pub async fn next(&mut self) -> Option<TailReceipt> {
        let request = self.receiver.recv().await?;
        Some(TailReceipt { runner: self.runner.clone(), request })
    }
}

impl TailReceipt {
    pub async fn keep(&self, tail: LogTail) -> Result<(), StoreError> {
        let Some(tails) = self.runner.tails.get() else { return Ok(()) };
        tails.put(&self.request.uid, &self.request.namespace, tail, self.runner.options.clock.now()).await
    }

    /// Lets the verdict go ahead, whether or not a tail was kept.
    pub fn finish(self) {
        self.runner.step(|engine, now| engine.tail_done(&self.request, now));
    }
}
