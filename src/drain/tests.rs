//! The planner, with an injected clock.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use proptest::prelude::*;

use super::{
    config::Config,
    force::Siblings,
    memory::{Memory, Request, SidecarStop},
    options::Options,
    plan::{Action, plan},
    record::{Record, Unreadable},
    scene::{Resident, Scene, Work},
};
use crate::{
    api::{self, DrainNodeRequest, OverrideBudgets},
    cluster::{ApiError, Refusal},
    model::{time::Period, *},
};

const HOUR: u64 = 3600;
const TICK: Duration = Duration::from_nanos(1);

fn now() -> Timestamp {
    Timestamp::constant(1_800_000_000, 0)
}

fn ago(seconds: u64) -> Timestamp {
    now() - Duration::from_secs(seconds)
}

/// Ready, managed, and old enough for anything.
fn pod(name: &str) -> Pod {
    let meta = Meta { uid: name.into(), name: name.into(), created: Some(ago(1000 * HOUR)), ..Meta::default() };
    let controller = Some(Box::new(Owner { kind: "ReplicaSet".into(), name: "web".into() }));
    Pod { meta, controller, phase: Phase::Running, ready: true, start_time: Some(ago(60)), ..Pod::default() }
}

fn aged(name: &str, seconds: u64) -> Pod {
    let mut pod = pod(name);
    pod.meta.created = Some(ago(seconds));
    pod
}

fn budget(name: &str, allowed: i32) -> Arc<Budget> {
    let meta =
        Meta { uid: name.into(), name: name.into(), version: Version(allowed.to_string().into()), ..Meta::default() };
    Arc::new(Budget { meta, disruptions_allowed: allowed, current_healthy: 1, desired_healthy: 2, ..Budget::default() })
}

/// A drain that began a day ago, of pods that are all under `budgets`.
fn scene(pods: impl IntoIterator<Item = Pod>, budgets: &[Arc<Budget>], options: Options) -> Scene {
    let resident = |pod| Resident { pod: Arc::new(pod), work: Work::NotATask, budgets: budgets.to_vec() };
    let mut record = Record::begin(&Node::default(), None, None, ago(24 * HOUR));
    record.options = options;
    let residents = pods.into_iter().map(resident).collect();
    Scene { node: Arc::default(), record, residents, siblings: Default::default(), now: now() }
}

fn forcing() -> Options {
    let request = DrainNodeRequest { override_budgets: Some(OverrideBudgets::default()), ..Default::default() };
    Options::default().updated(&request).unwrap()
}

/// A blocked pod that the default thresholds would force, were it not for its `siblings`.
fn forceable(pod: Pod, siblings: &[Pod]) -> Scene {
    let mut scene = scene([pod.clone()], &[budget("web", 0)], forcing());
    let covered = Vec::from_iter(siblings.iter().cloned().chain([pod]).map(Arc::new));
    scene.siblings.insert("web".into(), Siblings::among(covered.iter()));
    scene
}

/// For each pod, its action, or else its wait.
fn outline(scene: &Scene, memory: &Memory) -> Vec<String> {
    let decisions = plan(scene, memory, &Config::default()).decisions.into_iter();
    decisions
        .map(|it| it.action.map(|it| format!("{it:?}")).or(it.hold.map(|it| it.reason.into())).unwrap_or_default())
        .collect()
}

fn at_first(scene: &Scene) -> Vec<String> {
    outline(scene, &Memory::default())
}

fn refusal(code: u16, message: &str, cause: &str) -> ApiError {
    Refusal { code, message: message.into(), causes: vec![(cause.into(), "".into())], ..Refusal::default() }.into()
}

#[test]
fn each_force_condition_holds_a_pod_back_alone_until_its_boundary() {
    let with = |change: fn(&mut Record)| {
        let mut scene = forceable(pod("a"), &[]);
        change(&mut scene.record);
        scene
    };
    let unready = Pod { ready: false, ..aged("b", 6 * HOUR) };
    let cases = [
        ("grace_period", with(|record| record.started = ago(6 * HOUR))),
        ("interval", with(|record| record.last_forced = Some(ago(300)))),
        ("min_pod_age", forceable(aged("a", 72 * HOUR), &[])),
        ("min_ready_sibling_age of b", forceable(pod("a"), &[pod("c"), aged("b", HOUR), pod("d")])),
        ("min_unready_sibling_age of b", forceable(pod("a"), &[unready, aged("c", 2 * HOUR)])),
    ];
    for (condition, mut scene) in cases {
        assert_eq!(at_first(&scene), ["Force"], "{condition}");
        scene.now -= TICK;
        let plan = plan(&scene, &Memory::default(), &Config::default());
        let (hold, action) = (plan.decisions[0].hold.as_ref().unwrap(), plan.decisions[0].action);
        assert!(hold.message.ends_with(&format!("waits for {condition} until {}", now())), "{hold:?}");
        assert_eq!((action, hold.until, plan.look_again), (None, Some(now()), Some(now())));
    }
}

#[test]
fn finished_pods_jobs_and_the_pod_itself_are_not_siblings() {
    let job = Pod { controller: Some(Box::new(Owner { kind: "Job".into(), name: "j".into() })), ..aged("job", 0) };
    let finished = Pod { phase: Phase::Failed, ready: false, ..aged("finished", 0) };
    let mut scene = forceable(aged("a", 1), &[job, finished, pod("b")]);
    scene.record.options.override_budgets.as_mut().unwrap().min_pod_age = Period::secs(0);
    assert_eq!(at_first(&scene), ["Force"]);
}

#[test]
fn pods_are_forced_one_at_a_time_and_only_at_rest() {
    let mut scene = scene([pod("a"), pod("b")], &[budget("one", 5), budget("two", 5)], forcing());
    let mut memory = Memory::default();
    memory.observe(&scene);
    assert_eq!(outline(&scene, &memory), ["Force", "SeveralBudgets"]);
    memory.sent(&pod("a"), Request::Forcing);
    assert_eq!(outline(&scene, &memory), ["SeveralBudgets", "SeveralBudgets"]);
    memory.answered(&scene.residents[0], Ok(()), now());
    assert_eq!(outline(&scene, &memory), ["", "SeveralBudgets"]);
    let deletion = Some(Deletion { deadline: now(), grace_period: Duration::from_secs(30) });
    scene.residents[0].pod = Arc::new(Pod { deletion, ..pod("a") });
    assert_eq!(outline(&scene, &memory), ["Terminating", "SeveralBudgets"]);

    scene.residents.remove(0);
    memory.observe(&scene);
    assert_eq!(outline(&scene, &memory), ["SeveralBudgets"]);
    scene.now = memory.siblings_by;
    assert_eq!(outline(&scene, &memory), ["Force"]);
}

#[test]
fn throttling_and_denials_are_retried_and_never_forced() {
    let imitation = r#"admission webhook "guard.example.com" denied the request: not now"#;
    let cases = [
        (refusal(429, "Too many requests, please try again later.", ""), "Throttled"),
        (ApiError::RateLimited { per_second: 1 }, "Throttled"),
        (refusal(429, imitation, "DisruptionBudget"), "AdmissionDenied"),
        (refusal(403, "pdb disruptions allowed is negative", "DisruptionBudget"), "Forbidden"),
        (refusal(500, "failed calling webhook", ""), "EvictionFailed"),
    ];
    for (error, reason) in cases {
        let (mut scene, mut memory) = (forceable(pod("a"), &[]), Memory::default());
        memory.answered(&scene.residents[0], Err(&error), now());
        assert_eq!(outline(&scene, &memory), [reason]);
        scene.now = plan(&scene, &memory, &Config::default()).look_again.unwrap();
        assert_eq!(outline(&scene, &memory), ["Evict"], "{reason}");
    }
}

#[test]
fn a_refused_pod_is_retried_when_its_budget_changes_or_by_the_slow_timer() {
    let (mut scene, mut memory) = (scene([pod("a")], &[budget("web", 1)], Options::default()), Memory::default());
    memory.answered(&scene.residents[0], Err(&refusal(429, "", "DisruptionBudget")), now());
    assert_eq!(outline(&scene, &memory), ["DisruptionBudget"]);
    for (allowed, expected) in [(2, "Evict"), (0, "DisruptionBudget")] {
        scene.residents[0].budgets = vec![budget("web", allowed)];
        assert_eq!(outline(&scene, &memory), [expected]);
    }
    scene.now += Config::default().retry_interval.0;
    assert_eq!(outline(&scene, &memory), ["Evict"]);
}

#[test]
fn a_budget_is_rationed_as_the_api_server_would() {
    let pending = Pod { phase: Phase::Pending, ready: false, ..pod("pending") };
    let pods = [pending, pod("a"), pod("b"), pod("c"), Pod { ready: false, ..pod("unready") }];
    let mut scene = scene(pods, &[budget("web", 2)], Options::default());
    assert_eq!(at_first(&scene), ["Evict", "Evict", "Evict", "DisruptionBudget", "DisruptionBudget"]);

    scene.residents[4].budgets = vec![Arc::new(Budget { always_allow_unhealthy: true, ..(*budget("web", 2)).clone() })];
    let mut memory = Memory::default();
    memory.sent(&pod("c"), Request::InFlight);
    assert_eq!(outline(&scene, &memory), ["Evict", "Evict", "DisruptionBudget", "", "Evict"]);
}

#[test]
fn markers_hold_until_overridden() {
    let marked = |key, value| {
        let mut pod = pod(value);
        (pod.meta.labels, pod.meta.annotations) = (Pairs::from_iter([(key, value)]), Pairs::from_iter([(key, value)]));
        pod
    };
    let (karpenter, autoscaler) = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict");
    let cases = [
        (marked(karpenter, "true"), ["DoNotDisrupt", "DoNotDisrupt", "Evict"]),
        (marked(karpenter, "1m1s"), ["DoNotDisrupt", "DoNotDisrupt", "Evict"]),
        (marked(karpenter, "1m"), ["Evict"; 3]),
        (marked(karpenter, "false"), ["Evict"; 3]),
        (marked("cluster.x-k8s.io/drain", "wait-completed"), ["WaitCompleted", "WaitCompleted", "Evict"]),
        (marked("cluster.x-k8s.io/drain", "skip"), ["SkipMarker"; 3]),
        (marked(autoscaler, "false"), ["Evict", "NotSafeToEvict", "Evict"]),
        (Pod { controller: None, ..marked(autoscaler, "true") }, ["Unmanaged", "Evict", "Evict"]),
    ];
    let hurried = Options { wait_for_tasks: Some(Period::secs(0)), ..forcing() };
    let honouring = Options { honor_safe_to_evict: true, ..hurried };
    for (pod, expected) in cases {
        let options = [hurried, honouring, Options { override_markers: true, ..honouring }];
        assert_eq!(options.map(|options| at_first(&scene([pod.clone()], &[], options)).remove(0)), expected);
    }
}

#[test]
fn work_holds_until_wait_for_tasks_ends_and_sidecars_get_their_chance() {
    let options = Options { wait_for_tasks: Some(Period::secs(24 * HOUR)), ..Options::default() };
    let mut scene = scene(["a", "b", "c", "d"].map(pod), &[], options);
    let work = [Work::Unfinished, Work::Helper("wait".into()), Work::Done, Work::Sidecars];
    scene.residents.iter_mut().zip(work).for_each(|(resident, work)| resident.work = work);
    assert_eq!(at_first(&scene), ["Evict", "Evict", "Evict", "StopSidecars"]);

    let mut memory = Memory::default();
    for (began, expected) in [(now(), "StoppingSidecars"), (ago(5), "Evict")] {
        memory.entry(&pod("d")).sidecars =
            Some(SidecarStop { began, is_running: true, failure: None, is_futile: false });
        assert_eq!(outline(&scene, &memory)[3], expected);
    }
    scene.now -= TICK;
    assert_eq!(outline(&scene, &memory), ["RunningTask", "RunningHelper", "Finishing", "StoppingSidecars"]);
}

fn owned_by(kind: &str) -> Pod {
    Pod { controller: Some(Box::new(Owner { kind: kind.into(), name: "owner".into() })), ..pod("a") }
}

#[test]
fn a_finished_job_is_not_made_to_fail() {
    let mut held = scene([owned_by("Job")], &[], Options::default());
    held.residents[0].work = Work::Sidecars;
    let mut memory = Memory::default();
    for (is_futile, expected) in [(false, "StopSidecars"), (true, "SidecarNotStopped")] {
        let failure = Some((ago(HOUR), String::new()));
        memory.entry(&pod("a")).sidecars =
            Some(SidecarStop { began: ago(HOUR), is_running: false, failure, is_futile });
        assert_eq!(outline(&held, &memory), [expected]);
    }

    held.record.options.wait_for_tasks = Some(Period::secs(0));
    held.residents[0].work = Work::Done;
    memory.observe(&held);
    assert_eq!(outline(&held, &memory), ["Finishing"]);
    held.now += Duration::from_secs(10);
    memory.observe(&held);
    assert_eq!(outline(&held, &memory), ["Evict"]);
}

#[test]
fn a_statefulset_gets_a_moment_to_put_its_pod_back() {
    for (kind, is_awaited) in [("StatefulSet", true), ("ReplicaSet", false)] {
        let (before, mut memory) = (scene([owned_by(kind)], &[], Options::default()), Memory::default());
        memory.observe(&before);
        memory.answered(&before.residents[0], Ok(()), now());
        memory.observe(&scene([], &[], Options::default()));
        assert_eq!(memory.returns_by > now(), is_awaited, "{kind}");
    }
}

#[test]
fn a_finished_pod_holds_only_if_its_deletion_is_recent() {
    let deleted = |name, deadline| {
        let deletion = Some(Deletion { deadline, grace_period: Duration::ZERO });
        Pod { phase: Phase::Succeeded, deletion, finalizers: ["keep".into()].into(), ..pod(name) }
    };
    let pods = [deleted("a", now()), deleted("b", ago(HOUR)), deleted("c", ago(25 * HOUR))];
    assert_eq!(at_first(&scene(pods, &[], Options::default())), ["Terminating", "Finalizer", "Finished"]);
}

fn annotated(annotations: &[(&str, &str)]) -> Node {
    Node { meta: Meta { annotations: annotations.iter().copied().collect(), ..Meta::default() }, ..Node::default() }
}

#[test]
fn format_1_stays_readable_and_damaged_clocks_force_least() {
    let record = r#"{"version":1,"id":"a1","state":"draining","cordoned":true,"options":{"wait_for_tasks":"1h30m"}}"#;
    let read = |started, forced| {
        let clocks = [("podherd.dev/drain-started", started), ("podherd.dev/drain-last-forced", forced)];
        Record::read(&annotated(&[("podherd.dev/drain", record), clocks[0], clocks[1]]), now()).unwrap().unwrap()
    };
    let sound = read("2027-01-15T07:00:00Z", "2027-01-15T07:59:00Z");
    assert_eq!((sound.started, sound.last_forced), (ago(HOUR), Some(ago(60))));
    assert_eq!(sound.options.wait_for_tasks, Some(Period::secs(5400)));
    let damaged = read("0", "");
    assert_eq!((damaged.started, damaged.last_forced, damaged.damaged.len()), (now(), Some(now()), 2));

    for bad in ["", "[]", r#"{"version":1}"#, &record.replace("a1", "../a1")] {
        assert!(matches!(Record::read(&annotated(&[("podherd.dev/drain", bad)]), now()), Err(Unreadable::Damaged(_))));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(5), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn without_override_budgets_nothing_is_forced_and_no_budget_is_overspent(
        allowed in 0..4,
        budgets in 1..3_usize,
        ages in prop::collection::vec(0..2000 * HOUR, 1..8),
        switches in any::<[bool; 3]>(),
    ) {
        let [evict_unmanaged, override_markers, honor_safe_to_evict] = switches;
        let wait_for_tasks = Some(Period::secs(0));
        let options = Options { wait_for_tasks, evict_unmanaged, override_markers, honor_safe_to_evict, ..Options::default() };
        let pods = ages.iter().enumerate().map(|(index, age)| aged(&index.to_string(), *age));
        let scene = scene(pods, &[budget("one", allowed), budget("two", allowed)][..budgets], options);
        let actions = Vec::from_iter(plan(&scene, &Memory::default(), &Config::default()).decisions.iter().filter_map(|it| it.action));
        let expected = if budgets == 1 { ages.len().min(allowed as usize) } else { 0 };
        prop_assert_eq!(actions, vec![Action::Evict; expected]);
    }

    #[test]
    fn any_duration_survives_the_annotation(seconds in 0..315_576_000_000_u64, nanos in 0..1_000_000_000_u32, shift in 0..40_u32) {
        let wait_for_tasks = Some(api::duration(Duration::new(seconds >> shift, nanos >> shift.min(31))));
        let mut record = Record::begin(&Node::default(), None, None, now());
        record.options = forcing().updated(&DrainNodeRequest { wait_for_tasks, ..Default::default() }).unwrap();
        let patch = record.patch(&Node::default(), None);
        let annotations = patch["metadata"]["annotations"].as_object().unwrap().iter();
        let stored = Vec::from_iter(annotations.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))));
        prop_assert_eq!(Record::read(&annotated(&stored), now()), Ok(Some(record)));
    }
}
