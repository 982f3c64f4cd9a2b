//! Turning one plan after another into steps: only what has changed is told.

use std::{
    collections::{BTreeMap, HashSet},
    sync::Arc,
};

use tonic::Code;

use super::{
    hold::{Hold, some_of},
    options::Options,
    plan::Plan,
    story::{self, Story},
};
use crate::{
    api::{DrainNodeResponse, DrainStep},
    error::Error,
    model::{Pod, Text, Uid},
};

pub struct Narrator {
    story: Arc<Story>,
    node: Text,
    pods: BTreeMap<Uid, Told>,
    node_hold: Option<Hold>,
    options: Option<Options>,
    remaining: usize,
    unsent: Vec<DrainNodeResponse>,
}

struct Told {
    pod: Arc<Pod>,
    stays: bool,
    hold: Option<Hold>,
    was_ended: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    Drained,
    TimedOut,
    Cancelled,
    /// The node was uncordoned, or the drain's record taken off it.
    Withdrawn,
    NodeDeleted,
}

impl Told {
    fn kind(&self) -> DrainStep {
        if self.stays { DrainStep::Skipped } else { DrainStep::Waiting }
    }
}

impl Narrator {
    pub fn new(story: Arc<Story>, node: Text) -> Self {
        Self { story, node, pods: BTreeMap::new(), node_hold: None, options: None, remaining: 0, unsent: Vec::new() }
    }

    /// Tells how `plan` differs from the last. A pod's departure is not told while its eviction `awaits_answer`.
    pub fn tell(
        &mut self,
        options: Options,
        plan: &Plan<'_>,
        node_hold: Option<Hold>,
        awaits_answer: impl Fn(&str) -> bool,
    ) {
        let is_first = self.options.is_none();
        for decision in &plan.decisions {
            let pod = &decision.resident.pod;
            self.pods.entry(pod.meta.uid.clone()).or_insert_with(|| {
                self.remaining += usize::from(!decision.stays);
                Told { pod: pod.clone(), stays: decision.stays, hold: None, was_ended: false }
            });
        }
        if self.options.replace(options).is_some_and(|earlier| earlier != options) {
            let message = format!("the drain goes on with {}", options.describe());
            self.say(DrainStep::OptionsChanged, None, Hold::new("OptionsChanged", message));
        }

        let present: HashSet<&Uid> = plan.decisions.iter().map(|it| &it.resident.pod.meta.uid).collect();
        let mut has_changed = self.see_off(|uid| !present.contains(uid) && !awaits_answer(uid));
        for decision in &plan.decisions {
            let pod = &decision.resident.pod;
            let Some(told) = self.pods.get_mut(&pod.meta.uid) else { continue };
            if told.hold == decision.hold || awaits_answer(&pod.meta.uid) {
                continue;
            }
            has_changed = true;
            let has_finished = !told.stays && decision.stays && pod.phase.is_terminal();
            self.remaining = self.remaining + usize::from(told.stays) - usize::from(decision.stays);
            (told.stays, told.hold) = (decision.stays, decision.hold.clone());
            let kind = if has_finished { DrainStep::Gone } else { told.kind() };
            // That an evicted pod is shutting down is no news.
            if let Some(hold) = told.hold.clone().filter(|hold| !told.was_ended || hold.reason != Hold::TERMINATING) {
                self.say(kind, Some(pod), hold);
            }
        }
        if self.node_hold != node_hold {
            has_changed = true;
            self.node_hold.clone_from(&node_hold);
            self.unsent.extend(node_hold.map(|hold| story::step(DrainStep::Waiting, None, hold, self.remaining)));
        }
        if is_first || has_changed || !self.unsent.is_empty() {
            self.publish(None);
        }
    }

    /// Notes, once, that the pod was evicted or forced. The next `tell` sends it.
    pub fn ended(&mut self, pod: &Pod, was_forced: bool) {
        let Some(told) = self.pods.get_mut(&pod.meta.uid).filter(|told| !told.was_ended && !told.stays) else { return };
        told.was_ended = true;
        if was_forced {
            self.say(DrainStep::Forced, Some(pod), Hold::new("OverrideBudgets", "it was deleted past its budget"));
        } else {
            self.say(DrainStep::Evicted, Some(pod), Hold::new("Evicted", "its eviction was accepted"));
        }
    }

    /// The waits that other replicas can't work out, as `Record::notes` has them.
    pub fn private_holds(&self) -> impl Iterator<Item = (Uid, &Hold)> {
        let pods = self.pods.iter().filter_map(|(uid, told)| Some((uid.clone(), told.hold.as_ref()?)));
        self.node_hold.iter().map(|hold| (Uid::default(), hold)).chain(pods).filter(|(_, hold)| hold.is_private)
    }

    /// What is left, and why.
    pub fn summary(&self) -> String {
        let pods = self.pods.values().filter(|told| !told.stays).map(|Told { pod, hold, .. }| {
            let reason = hold.as_ref().map_or("Evicting", |hold| &hold.reason);
            format!("{}/{} ({reason})", pod.meta.namespace, pod.meta.name)
        });
        some_of(self.node_hold.iter().map(|hold| format!("the node ({})", hold.reason)).chain(pods))
    }

    pub fn end(&mut self, ending: Ending) {
        let node = self.node.clone();
        let cancelled =
            |how: &str| Error::new(Code::Cancelled, "DRAIN_CANCELLED", format!("the drain of {node} {how}"));
        let result = match ending {
            Ending::Drained => {
                // The watch on pods can be behind the one on nodes.
                self.pods.retain(|_, told| !told.stays);
                self.see_off(|_| true);
                self.node_hold = None;
                self.say(DrainStep::Done, None, Hold::new("Drained", format!("the node {node} is drained")));
                Ok(())
            }
            Ending::TimedOut => {
                let message = format!(
                    "the drain of {node} timed out, and the node stays cordoned; it was held by {}",
                    self.summary()
                );
                Err(Error::new(Code::DeadlineExceeded, "DRAIN_TIMED_OUT", message))
            }
            Ending::Cancelled => Err(cancelled("was cancelled, and the node stays cordoned")),
            Ending::Withdrawn => Err(cancelled("was cancelled: the node was uncordoned, or the drain taken off it")),
            Ending::NodeDeleted => {
                Err(Error::not_found("NODE_DELETED", format!("the node {node} was deleted during its drain")))
            }
        };
        self.publish(Some(result));
    }

    fn see_off(&mut self, is_gone: impl Fn(&Uid) -> bool) -> bool {
        let gone = Vec::from_iter(self.pods.extract_if(.., |uid, _| is_gone(uid)));
        for (_, told) in gone.iter().filter(|(_, told)| !told.stays) {
            self.remaining -= 1;
            self.say(DrainStep::Gone, Some(&told.pod), Hold::new("Gone", "it has left the node"));
        }
        !gone.is_empty()
    }

    fn say(&mut self, kind: DrainStep, pod: Option<&Pod>, hold: Hold) {
        self.unsent.push(story::step(kind, pod.map(|pod| &pod.meta), hold, self.remaining));
    }

    fn publish(&mut self, ending: Option<crate::error::Result<()>>) {
        let node = self.node_hold.iter().map(|hold| (DrainStep::Waiting, None, hold));
        let pods = self.pods.values().filter_map(|told| Some((told.kind(), Some(&told.pod.meta), told.hold.as_ref()?)));
        let standing = node.chain(pods).map(|(kind, pod, hold)| story::step(kind, pod, hold.clone(), self.remaining));
        let standing = standing.collect();
        self.story.write(|pages| {
            self.unsent.drain(..).for_each(|step| pages.push(step));
            (pages.standing, pages.remaining) = (Some(standing), story::count(self.remaining));
            pages.ending = pages.ending.take().or(ending);
        });
    }
}
