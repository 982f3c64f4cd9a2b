//! A caller's end of the streaming calls. Nothing is buffered: a stream that is not read has stalled.

use std::time::Duration;

use podherd::api::{watch_task_states_response::Event, *};
use tonic::{Status, Streaming};

use super::in_time;

pub struct Subscriber(pub Streaming<WatchTaskStatesResponse>);

impl Subscriber {
    /// Reads for this long, and returns what came.
    pub async fn read_for(&mut self, seconds: u64) -> Vec<Event> {
        let deadline = tokio::time::Instant::now() + Duration::from_secs(seconds);
        let mut events = Vec::new();
        while let Ok(message) = tokio::time::timeout_at(deadline, self.0.message()).await {
            events.extend(message.unwrap().expect("a watch never ends with OK").event);
        }
        events
    }

    /// Reads for this long, and returns the keys that were reported missing.
    pub async fn missing_within(&mut self, seconds: u64) -> Vec<String> {
        let mut keys = Vec::new();
        for event in self.read_for(seconds).await {
            if let Event::Missing(missing) = event {
                keys.push(missing.key);
            }
        }
        keys
    }
}

pub struct Progress(pub Streaming<DrainNodeResponse>);

impl Progress {
    /// Reads until the drain waits for `reason`.
    pub async fn until_waiting_for(&mut self, reason: &str) {
        let reading = async {
            loop {
                let step = self.0.message().await.unwrap().expect("the drain goes on");
                if step.step() == DrainStep::Waiting && step.reason == reason {
                    return;
                }
            }
        };
        in_time(&format!("the drain to wait for {reason}"), reading).await;
    }

    /// Reads to the end. Returns the steps that were still unread, each with its pod's name.
    pub async fn finish(mut self) -> Result<Vec<(DrainStep, String)>, Status> {
        let reading = async {
            let mut steps = Vec::new();
            while let Some(step) = self.0.message().await? {
                steps.push((step.step(), step.pod_name));
            }
            Ok(steps)
        };
        in_time("the drain's end", reading).await
    }
}
