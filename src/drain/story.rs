//! A drain's progress, as this replica's callers hear it.

use std::{
    collections::VecDeque,
    sync::atomic::{AtomicBool, Ordering},
};

use jiff::Timestamp;
use tokio::sync::watch;

use super::hold::Hold;
use crate::{
    api::{self, DrainNodeResponse, DrainStep},
    error::Result,
    model::Meta,
};

/// A caller that falls further behind is told where things stand instead.
const KEPT_STEPS: usize = 2048;

#[derive(Default)]
pub struct Story {
    pages: watch::Sender<Pages>,
    has_teller: AtomicBool,
}

#[derive(Default)]
pub struct Pages {
    steps: VecDeque<DrainNodeResponse>,
    /// How many steps there have been.
    length: usize,
    /// The waits and skips that apply now. `None` before the first look.
    pub standing: Option<Vec<DrainNodeResponse>>,
    pub remaining: i32,
    pub ending: Option<Result<()>>,
}

pub fn step(step: DrainStep, pod: Option<&Meta>, hold: Hold, remaining: usize) -> DrainNodeResponse {
    let [namespace, pod_name, uid] = pod.map_or([""; 3], |pod| [&pod.namespace, &pod.name, &pod.uid]).map(String::from);
    DrainNodeResponse {
        step: step.into(),
        namespace,
        pod_name,
        uid,
        reason: hold.reason.into(),
        message: hold.message,
        time: Some(api::timestamp(Timestamp::now())),
        remaining: count(remaining),
        until: hold.until.map(api::timestamp),
    }
}

pub fn count(items: usize) -> i32 {
    items.try_into().unwrap_or(i32::MAX)
}

impl Story {
    /// True for the first to ask.
    pub fn claim(&self) -> bool {
        !self.has_teller.swap(true, Ordering::Relaxed)
    }

    pub fn write(&self, write: impl FnOnce(&mut Pages)) {
        self.pages.send_modify(write);
    }

    /// The waits that apply now.
    pub async fn waits(&self) -> Vec<DrainNodeResponse> {
        let mut pages = self.pages.subscribe();
        let pages = pages.wait_for(|pages| pages.standing.is_some() || pages.ending.is_some()).await;
        let standing = pages.iter().flat_map(|pages| pages.standing.iter().flatten());
        standing.filter(|step| step.step() == DrainStep::Waiting).cloned().collect()
    }

    /// Where things stand, then every step from this moment on, then the ending.
    pub fn listen(&self) -> impl futures::Stream<Item = Result<DrainNodeResponse>> + use<> {
        let mut pages = self.pages.subscribe();
        let (mut unsent, mut heard) = {
            let pages = pages.borrow();
            (pages.recap(), pages.length)
        };
        async_stream::try_stream! {
            loop {
                let ending = {
                    let pages = pages.borrow_and_update();
                    match pages.steps.len().checked_sub(pages.length - heard) {
                        Some(first_new) => unsent.extend(pages.steps.range(first_new..).cloned()),
                        None => unsent = pages.recap(),
                    }
                    heard = pages.length;
                    pages.ending.clone()
                };
                for step in std::mem::take(&mut unsent) {
                    yield step;
                }
                if let Some(ending) = ending {
                    break ending?;
                }
                pages.changed().await.map_err(|_| crate::error::Error::shutting_down())?;
            }
        }
    }
}

impl Pages {
    pub fn push(&mut self, step: DrainNodeResponse) {
        if self.ending.is_some() {
            return;
        }
        if self.steps.len() == KEPT_STEPS {
            self.steps.pop_front();
        }
        self.steps.push_back(step);
        self.length += 1;
    }

    fn recap(&self) -> Vec<DrainNodeResponse> {
        let done = self.steps.back().filter(|step| step.step() == DrainStep::Done);
        let steps = self.standing.iter().flatten().chain(done);
        steps.map(|step| DrainNodeResponse { remaining: self.remaining, ..step.clone() }).collect()
    }
}
