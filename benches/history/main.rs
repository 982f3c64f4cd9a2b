//! A million stored verdicts: start-up time and memory as a ratio to those with 50,000, and a report over them all.
//!
//! `benches/run history` runs it, and docs/performance.md has the figures.

#![allow(clippy::unwrap_used)]

#[path = "../../tests/support/mod.rs"]
mod support;

mod report;
mod start;
mod stores;

use crate::{report::measure_endings, start::Start, stores::*, support::*};

const STORED: usize = 1_000_000;
const REPEATS: usize = 5;
const START_TARGET: f64 = 1.2;
const REPORT_TARGET_SECONDS: f64 = 0.5;
const FIRST_REPORT_TARGET: f64 = 3.0;

#[tokio::main]
async fn main() {
    let cluster = Cluster::shared().await;
    let template = real_verdict(&cluster).await;
    let small = Stores::fill(&cluster, &template, RETAINED).await;
    let large = Stores::fill(&cluster, &template, STORED).await;

    for (back_end, flag) in [("a data directory", "--data-dir"), ("PostgreSQL", "--store")] {
        compare_starts(&cluster, [&small, &large], back_end, flag).await;
        compare_reports(&cluster, [&small, &large], back_end, flag).await;
    }
}

async fn compare_starts(cluster: &Cluster, [small, large]: [&Stores; 2], back_end: &str, flag: &str) {
    let (mut of_small, mut of_large) = (Vec::new(), Vec::new());
    for _ in 0..REPEATS {
        of_small.push(small.measure_start(cluster, flag).await);
        of_large.push(large.measure_start(cluster, flag).await);
    }
    let print_row = |measure: &str, unit: &str, figure: fn(&Start) -> f64| {
        let [small, large] = [&of_small, &of_large].map(|starts| quantile(starts.iter().map(figure).collect(), 0.5));
        let ratio = large / small;
        println!(
            "| {measure} with a million verdicts in {back_end} | {large:.2} {unit} \
             | {small:.2} {unit}, 50,000 verdicts | {ratio:.2} | ≤ {START_TARGET} | {} |",
            result(ratio <= START_TARGET)
        );
    };
    print_row("time to ready", "s", |start| start.seconds);
    print_row("peak memory", "MiB", |start| start.peak_mebibytes);
}

async fn compare_reports(cluster: &Cluster, [small, large]: [&Stores; 2], back_end: &str, flag: &str) {
    let start = async |stores: &Stores| {
        stores.evict_files(flag);
        Podherd::spawn(&cluster.kubeconfig, CONFIG, &[flag, &stores.address(flag)]).await.ready().await
    };
    let of_small = quantile(small.measure_reports(&start(small).await, REPEATS).await, 0.5);
    let mut firsts = Vec::new();
    let mut others = Vec::new();
    let server = loop {
        let mut server = start(large).await;
        let mut times = large.measure_reports(&server, 1 + REPEATS).await;
        firsts.push(times.remove(0));
        others.extend(times);
        if firsts.len() == REPEATS {
            break server;
        }
        server.kill().await;
    };
    let first = quantile(firsts, 0.5);
    let of_large = quantile(others, 0.5);
    println!(
        "| a report over a million verdicts in {back_end} | {of_large:.2} s | {of_small:.2} s, 50,000 verdicts \
         | {:.1} | ≤ {REPORT_TARGET_SECONDS} s | {} |",
        of_large / of_small,
        result(of_large <= REPORT_TARGET_SECONDS)
    );
    println!(
        "| the first such report after a start, {back_end} | {first:.2} s | {of_large:.2} s, the later ones \
         | {:.1} | ≤ {FIRST_REPORT_TARGET} | {} |",
        first / of_large,
        result(first / of_large <= FIRST_REPORT_TARGET)
    );

    let alone = measure_endings(cluster, &server, false).await;
    let beside = measure_endings(cluster, &server, true).await;
    for (name, share) in [("p50", 0.5), ("p99", 0.99)] {
        let (alone, beside) = (quantile(alone.clone(), share), quantile(beside.clone(), share));
        println!(
            "| an ending while such reports run in a row, {name}, {back_end} | {beside:.1} ms | {alone:.1} ms, no report \
             | {:.2} | none | |",
            beside / alone
        );
    }
    eprintln!("{flag}: a peak of {:.0} MiB with reports", peak_mebibytes(&server));
}

fn quantile(mut figures: Vec<f64>, share: f64) -> f64 {
    figures.sort_by(f64::total_cmp);
    figures[(figures.len() as f64 * share) as usize]
}

fn result(is_met: bool) -> &'static str {
    if is_met { "met" } else { "**missed**" }
}
