//! Start-up time and memory.

use std::time::Instant;

use podherd::api::GetTaskRequest;

use crate::{stores::*, support::*};

pub struct Start {
    pub seconds: f64,
    pub peak_mebibytes: f64,
}

impl Stores {
    /// Each start but the first follows a `kill -9`.
    pub async fn measure_start(&self, cluster: &Cluster, flag: &str) -> Start {
        let began = Instant::now();
        let mut server = Podherd::spawn(&cluster.kubeconfig, CONFIG, &[flag, &self.address(flag)]).await.ready().await;
        let seconds = began.elapsed().as_secs_f64();

        let mut client = server.client().await;
        for number in (0..self.verdicts).step_by(self.verdicts / 1000) {
            client.get_task(GetTaskRequest { uid: uid_of(number), ..Default::default() }).await.unwrap();
        }
        let start = Start { seconds, peak_mebibytes: peak_mebibytes(&server) };
        eprintln!("{flag}, {} verdicts: {seconds:.2} s, {:.1} MiB", self.verdicts, start.peak_mebibytes);
        server.kill().await;
        start
    }
}
