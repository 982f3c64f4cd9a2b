use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use super::ApiError;

/// Spaces requests evenly, after a burst of two seconds' worth.
pub struct RateLimit {
    per_second: u32,
    /// When the requests admitted so far would all have been sent, with no burst.
    horizon: Mutex<Instant>,
}

const BURST: Duration = Duration::from_secs(2);
const MAX_WAIT: Duration = Duration::from_secs(2);

impl RateLimit {
    pub fn new(per_second: u32) -> Self {
        Self { per_second: per_second.max(1), horizon: Mutex::new(Instant::now()) }
    }

    pub async fn admit(&self) -> Result<(), ApiError> {
        let wait = {
            let (mut horizon, now) = (self.horizon.lock(), Instant::now());
            let next = now.max(*horizon) + Duration::from_secs(1) / self.per_second;
            let wait = (next - now).saturating_sub(BURST);
            if wait > MAX_WAIT {
                return Err(ApiError::RateLimited { per_second: self.per_second });
            }
            *horizon = next;
            wait
        };
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn bursts_then_queues_then_refuses() {
        let (limit, start) = (RateLimit::new(5), Instant::now());
        let admit = async || limit.admit().await.ok().map(|()| start.elapsed().as_millis());
        let admitted = futures::future::join_all((0..21).map(|_| admit())).await;
        assert_eq!([9, 10, 19, 20].map(|index| admitted[index]), [Some(0), Some(200), Some(2000), None]);
    }
}
