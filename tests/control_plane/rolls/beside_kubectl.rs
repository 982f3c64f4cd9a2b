//! Compares a roll with `kubectl drain` in a loop, each on a new cluster and two nodes at a time.

use futures::{StreamExt, stream};
use tokio::{process::Command, time::Instant};

use super::{CONFIG, SERVICE_PODS, changes::Recorder, pool::*, roll_by_command, twelve_busy_nodes};
use crate::support::*;

#[tokio::test]
#[ignore = "a measurement, which takes ten minutes"]
async fn a_roll_evicts_fewer_pods_than_kubectl_in_a_loop() {
    for (cpu, is_by_zone) in [("100m", true), ("100m", false), ("1", true), ("1", false)] {
        println!("each pod requests {cpu} of 8 CPUs; zone by zone: {is_by_zone}");
        let (pool, recorder) = twelve_busy_nodes(cpu).await;
        let server = Podherd::start(&pool.cluster, CONFIG).await;
        let flags = if is_by_zone { &["--exec", "true", "--by-label", ZONE][..] } else { &["--exec", "true"] };
        let roll = async { assert!(roll_by_command(&server, flags).await.status.success()) };
        let by_podherd = measure("podherd", roll, &pool, recorder).await;
        drop((server, pool));

        let (pool, recorder) = twelve_busy_nodes(cpu).await;
        let by_kubectl = measure("kubectl", kubectl_loop(&pool, is_by_zone), &pool, recorder).await;
        assert!(by_podherd < by_kubectl);
    }
}

/// Prints the figures, and returns how many pods were evicted, tasks included.
async fn measure(tool: &str, upgrade: impl Future<Output = ()>, pool: &Pool, recorder: Recorder) -> usize {
    let began = Instant::now();
    upgrade.await;
    let (time, findings) = (began.elapsed(), recorder.finish(pool).await);
    let per_pod = findings.evicted_services as f64 / SERVICE_PODS as f64;
    println!("  {tool}: {per_pod:.2} evictions a pod, {} tasks killed, {time:.0?}", findings.evicted_tasks);
    findings.evicted_services + findings.evicted_tasks
}

async fn kubectl_loop(pool: &Pool, is_by_zone: bool) {
    let mut nodes = pool.list("/api/v1/nodes").await;
    if is_by_zone {
        nodes.sort_by_key(|node| node["metadata"]["labels"][ZONE].to_string());
    }
    let upgrade = async |node| {
        for verb in ["drain", "uncordon"] {
            let mut kubectl = Command::new("kubectl");
            kubectl.arg("--kubeconfig").arg(&pool.cluster.kubeconfig).args([verb, name(node)]);
            assert!(kubectl.output().await.unwrap().status.success());
        }
    };
    stream::iter(&nodes).for_each_concurrent(2, upgrade).await;
}
