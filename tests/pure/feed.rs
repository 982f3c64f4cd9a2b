//! The feed's promises, for subscribers that read, stall and reconnect at random.

use std::{collections::BTreeMap, sync::Arc};

use podherd::{
    api::{Task, WatchTaskStatesResponse, watch_task_states_response::Event},
    feed::{Feed, Filter, Frame, Subscription},
    work::Snapshot,
};
use proptest::prelude::*;
use prost::Message;

use crate::stage::seeded;

/// `exit_code` numbers a task's versions.
fn version(id: usize, owner: u8, number: i32) -> Task {
    let labels = [("owner".into(), owner.to_string())].into();
    Task {
        uid: format!("uid-{id}"),
        key: format!("key-{id}"),
        namespace: format!("ns-{}", id % 2),
        labels,
        exit_code: Some(number),
        ..Task::default()
    }
}

fn filters() -> [Filter; 5] {
    let selector = |text: &str| Filter { selector: text.parse().unwrap(), ..Filter::default() };
    let in_namespace = Filter { namespaces: ["ns-1".into()].into(), ..selector("owner!=0") };
    [
        Filter::default(),
        selector("owner in (0,1)"),
        selector("owner!=2"),
        in_namespace,
        Filter { keys: ["key-1".into(), "key-4".into()].into(), ..selector("owner=1") },
    ]
}

/// Mirrors the tasks as a scheduler would.
struct Mirror {
    subscription: Subscription,
    tasks: BTreeMap<String, Task>,
    token: String,
    is_synced: bool,
    resets: usize,
    allows_batches: bool,
}

impl Mirror {
    fn new(feed: &Arc<Feed>, filter: &Arc<Filter>) -> Self {
        let subscription = Subscription::new(feed.clone(), filter.clone(), None);
        Self {
            subscription,
            tasks: BTreeMap::new(),
            token: String::new(),
            is_synced: false,
            resets: 0,
            allows_batches: false,
        }
    }

    /// Handles at most `limit` frames of one read. The rest is lost with the connection.
    fn read(&mut self, limit: usize) -> bool {
        let mut frames = Vec::new();
        let has_more = self.subscription.read(&mut frames);
        if self.allows_batches {
            Frame::join_into_batches(&mut frames);
        }
        for frame in frames.iter().take(limit) {
            let bytes = frame.encode_to_vec();
            assert_eq!(bytes.len(), frame.encoded_len());
            let message = WatchTaskStatesResponse::decode(&*bytes).unwrap();
            self.token = message.resume_token;
            match message.event.unwrap() {
                Event::Task(task) => self.take(task),
                Event::Batch(batch) => batch.tasks.into_iter().for_each(|task| self.take(task)),
                Event::Removed(removed) => drop(self.tasks.remove(&removed.uid)),
                Event::Synced(_) => self.is_synced = true,
                Event::Reset(_) => {
                    (self.tasks, self.is_synced, self.resets) = (BTreeMap::new(), false, self.resets + 1)
                }
                other => panic!("{other:?}"),
            }
        }
        has_more
    }

    fn take(&mut self, task: Task) {
        let step = self.tasks.get(&task.uid).map_or(1, |before| task.exit_code() - before.exit_code());
        assert!(step == 1, "version {} of {} is a repeat or follows a gap", task.exit_code(), task.uid);
        self.tasks.insert(task.uid.clone(), task);
    }
}

#[derive(Clone, Debug)]
enum Op {
    Change { id: usize, owner: u8 },
    Read,
    Reconnect { after: usize },
}

fn ops() -> impl Strategy<Value = Vec<Op>> {
    let change = (prop_oneof![0..6usize, 290..300usize], 0..3u8).prop_map(|(id, owner)| Op::Change { id, owner });
    prop::collection::vec(
        prop_oneof![8 => change, 3 => Just(Op::Read), 1 => (0..4usize).prop_map(|after| Op::Reconnect { after })],
        0..80,
    )
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn a_mirror_sees_every_version_in_order_and_ends_up_exact(filter in 0..5usize, log_bytes in prop_oneof![Just(1500usize), Just(1 << 20)], ops in ops(), allows_batches: bool) {
        let (feed, filter) = (Arc::new(Feed::new(log_bytes)), Arc::new(filters()[filter].clone()));
        // More than one read's worth, so that changes fall inside the snapshot.
        let mut truth: Vec<Task> = (0..300).map(|id| version(id, 1, 0)).collect();
        truth.iter().for_each(|task| feed.publish(Snapshot::from_task(task.clone()).into()));
        feed.open();
        let mut mirror = Mirror { allows_batches, ..Mirror::new(&feed, &filter) };
        let matching = |truth: &[Task]| -> BTreeMap<String, Task> {
            truth.iter().filter(|task| filter.matches(&Snapshot::from_task((*task).clone()))).map(|task| (task.uid.clone(), task.clone())).collect()
        };
        for op in ops {
            match op {
                Op::Change { id, owner } => {
                    truth[id] = version(id, owner, truth[id].exit_code() + 1);
                    feed.publish(Snapshot::from_task(truth[id].clone()).into());
                }
                Op::Read => {
                    let was_synced = mirror.is_synced;
                    mirror.read(usize::MAX);
                    prop_assert!(was_synced || !mirror.is_synced || mirror.tasks == matching(&truth), "synced came early");
                }
                Op::Reconnect { after } => {
                    mirror.read(after);
                    mirror.subscription = Subscription::new(feed.clone(), filter.clone(), mirror.token.parse().ok());
                }
            }
        }
        while mirror.read(usize::MAX) {}
        prop_assert!(mirror.is_synced);
        prop_assert_eq!(mirror.tasks, matching(&truth));
        prop_assert_eq!(feed.subscriber_count(), 1);
    }
}

#[test]
fn only_the_subscriber_that_falls_behind_is_reset() {
    let feed = Arc::new(Feed::new(2000));
    feed.open();
    let [all, _, _, _, by_key] = filters().map(Arc::new);
    let [mut keeps_up, mut stalls, mut unconcerned] = [&all, &all, &by_key].map(|filter| Mirror::new(&feed, filter));
    for mirror in [&mut keeps_up, &mut stalls, &mut unconcerned] {
        while mirror.read(usize::MAX) {}
    }
    let first = Arc::new(Snapshot::from_task(version(0, 0, 0)));
    feed.publish(first.clone());
    for number in 1..100 {
        keeps_up.read(usize::MAX);
        feed.publish(Snapshot::from_task(version(0, 0, number)).into());
    }
    assert_eq!(Arc::strong_count(&first), 1, "a stalled subscriber holds on to nothing");

    let resets = [keeps_up, stalls, unconcerned].map(|mut mirror| {
        while mirror.read(usize::MAX) {}
        (mirror.resets, mirror.tasks.get("uid-0").map(Task::exit_code))
    });
    assert_eq!(resets, [(0, Some(99)), (1, Some(99)), (0, None)]);
}

#[test]
fn a_token_does_not_carry_over_to_other_filters() {
    let feed = Arc::new(Feed::new(2000));
    feed.open();
    let [all, owned, ..] = filters().map(Arc::new);
    let mut mirror = Mirror::new(&feed, &owned);
    while mirror.read(usize::MAX) {}
    mirror.subscription = Subscription::new(feed.clone(), all, Some(mirror.token.parse().unwrap()));
    mirror.read(usize::MAX);
    assert_eq!(mirror.resets, 1);
}

#[test]
fn a_watch_on_a_key_or_a_small_namespace_looks_its_tasks_up_among_50_000() {
    let feed = Arc::new(Feed::new(2000));
    for id in 0..50_000 {
        let namespace = if id % 10_000 == 7 { "small" } else { "large" }.into();
        feed.publish(Snapshot::from_task(Task { namespace, ..version(id, 0, 0) }).into());
    }
    feed.open();
    let by_key = (0..2000).map(|id| (Filter { keys: [format!("key-{id}").into()].into(), ..Filter::default() }, 1));
    let by_namespace = (Filter { namespaces: ["small".into()].into(), ..Filter::default() }, 5);
    for (filter, tasks) in by_key.chain([by_namespace]) {
        let mut mirror = Mirror::new(&feed, &Arc::new(filter));
        let reads = std::iter::repeat_with(|| mirror.read(usize::MAX)).take_while(|has_more| *has_more).count();
        assert_eq!((mirror.is_synced, mirror.tasks.len()), (true, tasks));
        assert!(reads <= 3, "a scan takes some 200 reads, and this took {reads}");
    }
}
