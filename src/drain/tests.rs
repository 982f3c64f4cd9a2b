//! The planner, with an injected clock.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use proptest::prelude::*;

use super::{
    DrainConfig, DrainOptions, OptionChanges, Skip, Thresholds, WaitReason,
    plan::{
        Attempts, BudgetSiblings, DrainEnding, DrainRecord, NodeView, Pause, PodAction, PodDecision, PodOnNode,
        PodStatus, RecordState, Request, Standing, Unreadable, Wait, Work, attempts::SidecarStop, ongoing, plan,
    },
    removal::rejection,
};
use crate::{
    api::switches::Switches,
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
    let controller = Some(Arc::new(Owner { kind: "ReplicaSet".into(), name: "web".into(), ..Owner::default() }));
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
fn view(pods: impl IntoIterator<Item = Pod>, budgets: &[Arc<Budget>], options: DrainOptions) -> NodeView {
    let on_node = |pod| PodOnNode {
        flush_time: Default::default(),
        pod: Arc::new(pod),
        work: Work::NotATask,
        budgets: budgets.to_vec(),
        job: None,
        profile: Text::default(),
        profile_policy: None,
    };
    let mut record = DrainRecord::begin(&Node::default(), None, None, ago(24 * HOUR));
    record.options = options;
    let pods = pods.into_iter().map(on_node).collect();
    NodeView {
        node: Arc::default(),
        record,
        pods,
        siblings: Default::default(),
        unschedulable: Default::default(),
        force_is_off: None,
        now: now(),
    }
}

fn forcing() -> DrainOptions {
    DrainOptions { override_budgets: Some(Thresholds::default()), ..DrainOptions::default() }
}

/// A blocked pod that the default thresholds would force, were it not for its `siblings`.
fn forceable(pod: Pod, siblings: &[Pod]) -> NodeView {
    let mut view = view([pod.clone()], &[budget("web", 0)], forcing());
    let covered = Vec::from_iter(siblings.iter().cloned().chain([pod]).map(Arc::new));
    view.siblings.insert("web".into(), BudgetSiblings::among(covered.iter()));
    view
}

/// For each pod, its action, or else its wait.
fn outline(view: &NodeView, attempts: &Attempts) -> Vec<String> {
    let word = |decision: &PodDecision<'_>| match (decision.action, &decision.status) {
        (Some(action), _) => format!("{action:?}"),
        (None, PodStatus::Waiting(wait)) => wait.reason.to_string(),
        (None, PodStatus::Skipped(Skip::Marker)) => "SkipMarker".into(),
        (None, PodStatus::Skipped(Skip::Finished(_))) => "Finished".into(),
        (None, PodStatus::Skipped(other)) => format!("{other:?}"),
        (None, PodStatus::Evicting) => String::new(),
    };
    plan(view, attempts, &DrainConfig::default()).decisions.iter().map(word).collect()
}

fn at_first(view: &NodeView) -> Vec<String> {
    outline(view, &Attempts::default())
}

fn refusal(code: u16, message: &str, cause: &str) -> ApiError {
    Refusal { code, message: message.into(), causes: vec![(cause.into(), "".into())], ..Refusal::default() }.into()
}

#[test]
fn each_force_condition_holds_a_pod_back_alone_until_its_boundary() {
    let with = |change: fn(&mut DrainRecord)| {
        let mut view = forceable(pod("a"), &[]);
        change(&mut view.record);
        view
    };
    let unready = Pod { ready: false, ..aged("b", 6 * HOUR) };
    let cases = [
        ("grace_period", with(|record| record.started = ago(6 * HOUR))),
        ("interval", with(|record| record.last_forced = Some(ago(300)))),
        ("min_pod_age", forceable(aged("a", 72 * HOUR), &[])),
        ("min_ready_sibling_age of b", forceable(pod("a"), &[pod("c"), aged("b", HOUR), pod("d")])),
        ("min_unready_sibling_age of b", forceable(pod("a"), &[unready, aged("c", 2 * HOUR)])),
    ];
    for (condition, mut view) in cases {
        assert_eq!(at_first(&view), ["Force"], "{condition}");
        view.now -= TICK;
        let plan = plan(&view, &Attempts::default(), &DrainConfig::default());
        let (wait, action) = (plan.decisions[0].status.wait().unwrap(), plan.decisions[0].action);
        assert!(wait.message.ends_with(&format!("waits for {condition} until {}", now())), "{wait:?}");
        assert_eq!((action, wait.until, plan.plan_again), (None, Some(now()), Some(now())));
    }
}

#[test]
fn finished_pods_jobs_and_the_pod_itself_are_not_siblings() {
    let job = Pod {
        controller: Some(Arc::new(Owner { kind: "Job".into(), name: "j".into(), ..Owner::default() })),
        ..aged("job", 0)
    };
    let finished = Pod { phase: Phase::Failed, ready: false, ..aged("finished", 0) };
    let mut view = forceable(aged("a", 1), &[job, finished, pod("b")]);
    view.record.options.override_budgets.as_mut().unwrap().min_pod_age = Period::secs(0);
    assert_eq!(at_first(&view), ["Force"]);
}

#[test]
fn pods_are_forced_one_at_a_time_and_only_at_rest() {
    let mut view = view([pod("a"), pod("b")], &[budget("one", 5), budget("two", 5)], forcing());
    let mut attempts = Attempts::default();
    attempts.observe(&view);
    assert_eq!(outline(&view, &attempts), ["Force", "SeveralBudgets"]);
    attempts.sent(&pod("a"), Request::Forcing);
    assert_eq!(outline(&view, &attempts), ["SeveralBudgets", "SeveralBudgets"]);
    attempts.answered(&view.pods[0], Ok(()), now());
    assert_eq!(outline(&view, &attempts), ["", "SeveralBudgets"]);
    let deletion = Some(Deletion { deadline: now(), grace_period: Duration::from_secs(30) });
    view.pods[0].pod = Arc::new(Pod { deletion, ..pod("a") });
    assert_eq!(outline(&view, &attempts), ["Terminating", "SeveralBudgets"]);

    view.pods.remove(0);
    attempts.observe(&view);
    assert_eq!(outline(&view, &attempts), ["SeveralBudgets"]);
    view.now = attempts.siblings_by;
    assert_eq!(outline(&view, &attempts), ["Force"]);
}

#[test]
fn a_403_can_be_a_budgets() {
    let message = r#"poddisruptionbudget.policy "web" is forbidden: pdb disruptions allowed is negative"#;
    for error in [refusal(403, "too many evictions", "DisruptionBudget"), refusal(403, message, "")] {
        assert_eq!(crate::model::Obstacle::of(&error), crate::model::Obstacle::Budget);
    }
}

#[test]
fn throttling_and_denials_are_retried_and_never_forced() {
    let imitation = r#"admission webhook "guard.example.com" denied the request: not now"#;
    let cases = [
        (refusal(429, "Too many requests, please try again later.", ""), "Throttled"),
        (ApiError::RateLimited { per_second: 1 }, "Throttled"),
        (refusal(429, imitation, "DisruptionBudget"), "AdmissionDenied"),
        (refusal(403, r#"pods "a" is forbidden: User "podherd" cannot create resource"#, ""), "Forbidden"),
        (refusal(500, "failed calling webhook", ""), "EvictionFailed"),
    ];
    for (error, reason) in cases {
        let (mut view, mut attempts) = (forceable(pod("a"), &[]), Attempts::default());
        attempts.answered(&view.pods[0], Err(rejection(&error)), now());
        assert_eq!(outline(&view, &attempts), [reason]);
        view.now = plan(&view, &attempts, &DrainConfig::default()).plan_again.unwrap();
        assert_eq!(outline(&view, &attempts), ["Evict"], "{reason}");
    }
}

#[test]
fn a_refused_pod_is_retried_when_its_budget_changes_or_by_the_slow_timer() {
    let (mut view, mut attempts) =
        (view([pod("a")], &[budget("web", 1)], DrainOptions::default()), Attempts::default());
    attempts.answered(&view.pods[0], Err(rejection(&refusal(429, "", "DisruptionBudget"))), now());
    assert_eq!(outline(&view, &attempts), ["DisruptionBudget"]);
    for (allowed, expected) in [(2, "Evict"), (0, "DisruptionBudget")] {
        view.pods[0].budgets = vec![budget("web", allowed)];
        assert_eq!(outline(&view, &attempts), [expected]);
    }
    view.now += DrainConfig::default().retry_interval.0;
    assert_eq!(outline(&view, &attempts), ["Evict"]);
}

#[test]
fn a_budget_is_rationed_as_the_api_server_would() {
    let pending = Pod { phase: Phase::Pending, ready: false, ..pod("pending") };
    let pods = [pending, pod("a"), pod("b"), pod("c"), Pod { ready: false, ..pod("unready") }];
    let mut view = view(pods, &[budget("web", 2)], DrainOptions::default());
    assert_eq!(at_first(&view), ["Evict", "Evict", "Evict", "DisruptionBudget", "DisruptionBudget"]);

    view.pods[4].budgets = vec![Arc::new(Budget { always_allow_unhealthy: true, ..(*budget("web", 2)).clone() })];
    let mut attempts = Attempts::default();
    attempts.sent(&pod("c"), Request::InFlight);
    assert_eq!(outline(&view, &attempts), ["Evict", "Evict", "DisruptionBudget", "", "Evict"]);
}

#[test]
fn markers_hold_until_overridden() {
    let marked = |key, value| {
        let mut pod = pod(value);
        pod.meta.labels = Pairs::from_iter([(key, value)]);
        pod.meta.annotations = Pairs::from_iter([(key, value)]);
        pod
    };
    let (karpenter, autoscaler) = ("karpenter.sh/do-not-disrupt", "cluster-autoscaler.kubernetes.io/safe-to-evict");
    let cases = [
        (marked(karpenter, "true"), ["DoNotDisrupt", "DoNotDisrupt", "Evict"]),
        (marked(karpenter, "1m1s"), ["DoNotDisrupt", "DoNotDisrupt", "Evict"]),
        (marked(karpenter, "1m"), ["Evict"; 3]),
        (marked(karpenter, "false"), ["Evict"; 3]),
        (marked(karpenter, "False"), ["Evict"; 3]),
        (marked(karpenter, "soon"), ["Evict"; 3]),
        (marked("cluster.x-k8s.io/drain", "WaitCompleted"), ["WaitCompleted", "WaitCompleted", "Evict"]),
        (marked("cluster.x-k8s.io/drain", "Skip"), ["SkipMarker"; 3]),
        (marked("cluster.x-k8s.io/drain", "wait-completed"), ["WaitCompleted", "WaitCompleted", "Evict"]),
        (marked("cluster.x-k8s.io/drain", "skip"), ["SkipMarker"; 3]),
        (marked(autoscaler, "false"), ["Evict", "NotSafeToEvict", "Evict"]),
        (Pod { controller: None, ..marked(autoscaler, "true") }, ["Unmanaged", "Evict", "Evict"]),
    ];
    let hurried = DrainOptions { wait_for_tasks: Some(Period::secs(0)), ..forcing() };
    let honouring =
        DrainOptions { switches: Switches { honor_safe_to_evict: true, ..Switches::default() }, ..hurried.clone() };
    for (pod, expected) in cases {
        let options = [
            hurried.clone(),
            honouring.clone(),
            DrainOptions { switches: Switches { override_markers: true, ..honouring.switches }, ..honouring.clone() },
        ];
        assert_eq!(options.map(|options| at_first(&view([pod.clone()], &[], options)).remove(0)), expected);
    }
}

#[test]
fn work_holds_until_wait_for_tasks_ends_and_sidecars_get_their_chance() {
    let options = DrainOptions { wait_for_tasks: Some(Period::secs(24 * HOUR)), ..DrainOptions::default() };
    let mut view = view(["a", "b", "c", "d"].map(pod), &[], options);
    let work = [Work::Unfinished, Work::Helper("wait".into()), Work::Done, Work::Sidecars];
    view.pods.iter_mut().zip(work).for_each(|(on_node, work)| on_node.work = work);
    assert_eq!(at_first(&view), ["Evict", "Evict", "Evict", "StopSidecars"]);

    let mut attempts = Attempts::default();
    for (began, expected) in [(now(), "StoppingSidecars"), (ago(5), "Evict")] {
        attempts.entry(&pod("d")).sidecars =
            Some(SidecarStop { began, is_running: true, failure: None, is_futile: false });
        assert_eq!(outline(&view, &attempts)[3], expected);
    }
    view.now -= TICK;
    assert_eq!(outline(&view, &attempts), ["RunningTask", "RunningHelper", "Finishing", "StoppingSidecars"]);
}

fn owned_by(kind: &str) -> Pod {
    Pod {
        controller: Some(Arc::new(Owner { kind: kind.into(), name: "owner".into(), ..Owner::default() })),
        ..pod("a")
    }
}

#[test]
fn a_finished_job_is_not_made_to_fail() {
    let mut held = view([owned_by("Job")], &[], DrainOptions::default());
    held.pods[0].work = Work::Sidecars;
    let mut attempts = Attempts::default();
    for (is_futile, expected) in [(false, "StopSidecars"), (true, "SidecarNotStopped")] {
        let failure = Some((ago(HOUR), String::new()));
        attempts.entry(&pod("a")).sidecars =
            Some(SidecarStop { began: ago(HOUR), is_running: false, failure, is_futile });
        assert_eq!(outline(&held, &attempts), [expected]);
    }

    held.record.options.wait_for_tasks = Some(Period::secs(0));
    held.pods[0].work = Work::Done;
    attempts.observe(&held);
    assert_eq!(outline(&held, &attempts), ["Finishing"]);
    held.now += Duration::from_secs(10);
    attempts.observe(&held);
    assert_eq!(outline(&held, &attempts), ["Evict"]);
}

#[test]
fn a_statefulset_gets_a_moment_to_put_its_pod_back() {
    for (kind, is_awaited) in [("StatefulSet", true), ("ReplicaSet", false)] {
        let (before, mut attempts) = (view([owned_by(kind)], &[], DrainOptions::default()), Attempts::default());
        attempts.observe(&before);
        attempts.answered(&before.pods[0], Ok(()), now());
        attempts.observe(&view([], &[], DrainOptions::default()));
        assert_eq!(attempts.returns_by > now(), is_awaited, "{kind}");
    }
}

#[test]
fn a_finished_pod_holds_only_if_its_deletion_is_recent() {
    let deleted = |name, deadline| {
        let deletion = Some(Deletion { deadline, grace_period: Duration::ZERO });
        Pod { phase: Phase::Succeeded, deletion, finalizers: ["keep".into()].into(), ..pod(name) }
    };
    let pods = [deleted("a", now()), deleted("b", ago(HOUR)), deleted("c", ago(25 * HOUR))];
    assert_eq!(at_first(&view(pods, &[], DrainOptions::default())), ["Terminating", "Finalizer", "Finished"]);
}

fn annotated(annotations: &[(&str, &str)]) -> Node {
    Node { meta: Meta { annotations: annotations.iter().copied().collect(), ..Meta::default() }, ..Node::default() }
}

#[test]
fn format_1_stays_readable_and_damaged_clocks_force_least() {
    let record = r#"{"version":1,"id":"a1","state":"draining","cordoned":true,"options":{"wait_for_tasks":"1h30m"}}"#;
    let read = |started, forced| {
        let clocks = [("podherd.dev/drain-started", started), ("podherd.dev/drain-last-forced", forced)];
        DrainRecord::read(&annotated(&[("podherd.dev/drain", record), clocks[0], clocks[1]]), now()).unwrap().unwrap()
    };
    let sound = read("2027-01-15T07:00:00Z", "2027-01-15T07:59:00Z");
    assert_eq!((sound.started, sound.last_forced), (ago(HOUR), Some(ago(60))));
    assert_eq!(sound.options.wait_for_tasks, Some(Period::secs(5400)));
    let damaged = read("0", "");
    assert_eq!((damaged.started, damaged.last_forced, damaged.damaged.len()), (now(), Some(now()), 2));

    for bad in ["", "[]", r#"{"version":1}"#, &record.replace("a1", "../a1")] {
        assert!(matches!(
            DrainRecord::read(&annotated(&[("podherd.dev/drain", bad)]), now()),
            Err(Unreadable::Damaged(_))
        ));
    }
}

#[test]
fn a_note_keeps_its_format_and_a_newer_podherds_reason() {
    for (word, reason) in [("AdmissionDenied", WaitReason::AdmissionDenied), ("New", WaitReason::Other("New".into()))] {
        let text = format!(r#"{{"reason":"{word}","message":"no"}}"#);
        let wait: Wait = serde_json::from_str(&text).unwrap();
        assert_eq!(wait, Wait::new(reason, "no"));
        assert_eq!(serde_json::to_string(&wait).unwrap(), text);
    }
}

#[test]
fn a_drain_ends_as_its_own_record_says_and_is_withdrawn_without_one() {
    let ending = |id: &str, state: &str, unschedulable| {
        let record = format!(r#"{{"version":1,"id":"{id}","state":"{state}","cordoned":true,"options":{{}}}}"#);
        ongoing(&Node { unschedulable, ..annotated(&[("podherd.dev/drain", &record)]) }, "a1", now()).err()
    };
    assert_eq!(ending("a1", "draining", true), None);
    assert_eq!(ending("a1", "drained", true), Some(DrainEnding::Drained));
    assert_eq!(ending("a1", "timed_out", true), Some(DrainEnding::TimedOut));
    assert_eq!(ending("a1", "cancelled", true), Some(DrainEnding::Cancelled));
    assert_eq!(ending("a1", "drained", false), Some(DrainEnding::Withdrawn));
    assert_eq!(ending("b2", "drained", true), Some(DrainEnding::Withdrawn));
}

fn status_of(view: &NodeView, attempts: &Attempts, pause: Option<Pause>) -> Standing {
    Standing::of(view, &plan(view, attempts, &DrainConfig::default()), attempts, pause)
}

#[test]
fn only_a_confirmation_drains_a_node_and_none_is_sought_while_a_pod_may_remain() {
    let (occupied, empty) = (view([pod("a")], &[], DrainOptions::default()), view([], &[], DrainOptions::default()));
    let mut attempts = Attempts::default();
    assert!(!status_of(&occupied, &attempts, None).needs_confirmation());
    attempts.sent(&pod("a"), Request::InFlight);
    assert!(!status_of(&empty, &attempts, None).needs_confirmation());
    attempts.answered(&occupied.pods[0], Ok(()), now());
    attempts.returns_by = now() + TICK;
    assert!(!status_of(&empty, &attempts, None).needs_confirmation());

    attempts.returns_by = now();
    let status = status_of(&empty, &attempts, None);
    assert!(status.needs_confirmation());
    assert_eq!([true, false].map(|it| status.next_state(it)), [RecordState::Drained, RecordState::Draining]);
}

#[test]
fn a_timeout_or_a_pause_stops_evictions_and_a_stale_cache_also_writes() {
    let mut view =
        view([pod("a")], &[], DrainOptions { timeout: Some(Period::secs(24 * HOUR)), ..DrainOptions::default() });
    let attempts = Attempts::default();
    let late = status_of(&view, &attempts, None);
    assert_eq!((late.may_act_on_pods(), late.next_state(false)), (false, RecordState::TimedOut));

    view.now -= TICK;
    let queued = Pause::Queued(DrainConfig::default().max_concurrent);
    let cases =
        [(None, (true, true)), (Some(queued), (false, true)), (Some(Pause::CacheStale("".into())), (false, false))];
    for (pause, expected) in cases {
        let status = status_of(&view, &attempts, pause);
        assert_eq!((status.may_act_on_pods(), status.may_write_record()), expected);
        assert_eq!(status.next_state(false), RecordState::Draining);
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
        let switches = Switches { evict_unmanaged, override_markers, honor_safe_to_evict, ..Switches::default() };
        let options = DrainOptions { wait_for_tasks, switches, ..DrainOptions::default() };
        let pods = ages.iter().enumerate().map(|(index, age)| aged(&index.to_string(), *age));
        let view = view(pods, &[budget("one", allowed), budget("two", allowed)][..budgets], options);
        let actions = Vec::from_iter(plan(&view, &Attempts::default(), &DrainConfig::default()).decisions.iter().filter_map(|it| it.action));
        let expected = if budgets == 1 { ages.len().min(allowed as usize) } else { 0 };
        prop_assert_eq!(actions, vec![PodAction::Evict; expected]);
    }

    #[test]
    fn any_duration_survives_the_annotation(seconds in 0..315_576_000_000_u64, nanos in 0..1_000_000_000_u32, shift in 0..40_u32) {
        let wait_for_tasks = Some(Period::from(Duration::new(seconds >> shift, nanos >> shift.min(31))));
        let mut record = DrainRecord::begin(&Node::default(), None, None, now());
        record.options = forcing().updated(&OptionChanges { wait_for_tasks, ..Default::default() });
        let patch = record.patch(&Node::default(), None);
        let annotations = patch["metadata"]["annotations"].as_object().unwrap().iter();
        let stored = Vec::from_iter(annotations.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))));
        prop_assert_eq!(DrainRecord::read(&annotated(&stored), now()), Ok(Some(record)));
    }
}
