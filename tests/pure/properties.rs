//! What holds for every task, however its updates are dropped, repeated or relisted.

use std::{
    collections::HashMap,
    sync::{Arc, LazyLock},
};

use podherd::{
    api::{Task, TaskState},
    explain::{InputItem, InputObject},
    model::{Listing, Update, Version},
    task::Rules,
    work::Change,
};
use proptest::prelude::*;

use crate::{
    stage::*,
    traces::{expected, items},
};

static RULES: LazyLock<Arc<Rules>> = LazyLock::new(|| rules(""));
static TRACES: LazyLock<Vec<Vec<InputItem>>> =
    LazyLock::new(|| expected().keys().map(|path| items(path, &RULES)).collect());

#[derive(Clone, Copy, Debug)]
enum Fate {
    Delivered,
    Dropped,
    Repeated,
    /// Dropped, and a relist follows.
    Relisted,
    /// Delivered, followed by an older line again.
    Rewound(usize),
    /// Delivered after this many seconds.
    Delayed(i64),
}

fn fates() -> impl Strategy<Value = Vec<Fate>> {
    let fate = prop_oneof![
        3 => Just(Fate::Delivered),
        3 => Just(Fate::Dropped),
        1 => Just(Fate::Repeated),
        2 => Just(Fate::Relisted),
        1 => (0..30usize).prop_map(Fate::Rewound),
        1 => (1..600i64).prop_map(Fate::Delayed),
    ];
    prop::collection::vec(fate, 30)
}

fn deliver(stage: &mut Stage, line: &InputItem) {
    stage.play(line.clone());
}

fn relist(stage: &mut Stage, lines: &[InputItem]) {
    let current = lines.iter().rev().find_map(|line| match &line.object {
        InputObject::Pod(pod) => Some((!line.is_deleted).then(|| Arc::new((**pod).clone()))),
        _ => None,
    });
    stage.update(Update::Listed(Listing {
        passed_on: Vec::new(),
        objects: Vec::from_iter(current.flatten()),
        unreadable: Vec::new(),
        version: Version::default(),
    }));
}

fn verdict(task: &Task) -> impl PartialEq + std::fmt::Debug {
    (task.state(), &task.reason, &task.message, task.fault, task.retryable, task.exit_code, task.started, &task.history)
}

proptest! {
    #![proptest_config(seeded(3000))]

    #[test]
    fn states_go_forward_verdicts_stay_and_deleted_pods_end(trace in 0..TRACES.len(), fates in fates()) {
        let (lines, mut stage, mut clock) = (&TRACES[trace], Stage::with(RULES.clone()), 0);
        for (index, (line, fate)) in lines.iter().zip(fates).enumerate() {
            match fate {
                Fate::Delivered => deliver(&mut stage, line),
                Fate::Dropped => {}
                Fate::Repeated => [line, line].into_iter().for_each(|line| deliver(&mut stage, line)),
                Fate::Relisted => relist(&mut stage, &lines[..=index]),
                Fate::Rewound(to) => [line, &lines[to.min(index)]].into_iter().for_each(|line| deliver(&mut stage, line)),
                Fate::Delayed(seconds) => {
                    clock += seconds;
                    deliver(stage.advance_to(clock), line);
                }
            }
        }
        relist(&mut stage, lines);
        // A verdict can wait this long for a late Event.
        stage.advance_to(clock + 10);

        let mut latest: HashMap<String, Task> = HashMap::new();
        for change in stage.take_changes() {
            let Change::Updated { snapshot, ended } = change else { continue };
            let task = snapshot.task();
            prop_assert!(task.history.is_sorted_by(|a, b| a.state < b.state && a.time.unwrap().seconds <= b.time.unwrap().seconds));
            prop_assert_eq!(task.history.last().unwrap().state(), task.state());
            let before = latest.get(&task.uid);
            prop_assert_eq!(ended, task.state().is_terminal() && before.is_none_or(|before| !before.state().is_terminal()));
            if let Some(before) = before {
                prop_assert!(before.state() <= task.state() && before.started <= task.started && before.stop_confirmed <= task.stop_confirmed);
                // Only the wait of the state that it was in can still change.
                let mut passed = before.history.clone();
                if let Some(last) = passed.last_mut().filter(|last| !last.state().is_terminal()) {
                    last.reason.clone_from(&task.history[before.history.len() - 1].reason);
                }
                prop_assert!(task.history.starts_with(&passed));
                prop_assert!(!before.state().is_terminal() || verdict(before) == verdict(&task), "{before:?} became {task:?}");
            }
            latest.insert(task.uid.clone(), task);
        }
        for task in latest.values() {
            let exists = stage.engine.cache().pods.get(&task.uid).is_some();
            prop_assert!(exists != task.pod_deleted && (exists || task.state() >= TaskState::Succeeded), "{task:?}");
        }
    }
}
