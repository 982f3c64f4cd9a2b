//! The fault table: ordered rules that say whose fault an ending is. docs/faults.md explains the fields.
//!
//! The table is consulted only for a task that did not succeed, and a rule has no way to name a success.

use std::{collections::HashSet, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Deserializer, de::Error};

use super::{
    node_evidence::{self, NodeConditionTest},
    verdict::{FinalState, Outcome, Reason, Verdict},
};
use crate::{
    api::Fault,
    model::{Condition, DeviceHealth, Event, Exit, Glob, Node, Pairs, Pod, Selector, check_dns_label, time},
};

/// An Event that was not reported within this time of the ending is not about it.
const EVENT_WINDOW: Duration = Duration::from_secs(120);

/// What rules can read about the pod.
pub struct EndedPod<'a> {
    pub pod: &'a Pod,
    pub node: Option<&'a Node>,
    pub events: &'a [Event],
    pub profile: &'a str,
}

/// What rules can read about an ending, besides the verdict so far and the pod.
#[derive(Clone, Copy, Default)]
pub struct EndingFacts<'a> {
    /// The container that decided, if one did.
    pub container: &'a str,
    /// Its exit, if that was its own doing. The code with which it answers a SIGTERM says nothing.
    pub exit: Option<&'a Exit>,
    /// The pod was deleted while the container kept crashing, and `exit` is the last crash.
    pub is_crash_loop: bool,
    /// The reason for which the work was waiting when its deadline passed.
    pub holdup: &'a str,
    /// More about the cause than the verdict's message has.
    pub detail: &'a str,
    pub time: Option<Timestamp>,
}

/// A rule matches if each of its tests does. A test with a list needs one of its items.
#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct FaultRule {
    name: String,

    #[serde(default, deserialize_with = "not_null")]
    profiles: Option<Vec<String>>,
    #[serde(default, deserialize_with = "not_null")]
    selector: Option<Selector>,
    #[serde(default, deserialize_with = "not_null")]
    containers: Option<Vec<Glob>>,
    #[serde(default, deserialize_with = "not_null")]
    reasons: Option<Vec<Glob>>,
    #[serde(default, deserialize_with = "not_null")]
    exit_codes: Option<Vec<i32>>,
    #[serde(default, deserialize_with = "not_null")]
    messages: Option<Vec<Phrase>>,
    #[serde(default, deserialize_with = "not_null")]
    condition: Option<ConditionTest>,
    #[serde(default, deserialize_with = "not_null")]
    event: Option<EventTest>,
    #[serde(default, deserialize_with = "not_null")]
    crash_loop: Option<bool>,
    #[serde(default, deserialize_with = "not_null")]
    node_being_deleted: Option<bool>,
    #[serde(default, deserialize_with = "not_null")]
    node_selector: Option<Selector>,
    #[serde(default, deserialize_with = "not_null")]
    node_condition: Option<NodeConditionTest>,
    #[serde(default, deserialize_with = "not_null")]
    devices: Option<Vec<Glob>>,
    #[serde(default, deserialize_with = "not_null")]
    unhealthy_devices: Option<Vec<Glob>>,

    fault: RuleFault,
    reason: Option<Reason>,
    state: Option<RuleState>,
    /// Added to the verdict's message.
    note: Option<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct ConditionTest {
    r#type: String,
    #[serde(default)]
    status: ConditionStatus,
    #[serde(default, deserialize_with = "not_null")]
    reasons: Option<Vec<Glob>>,
    #[serde(default, deserialize_with = "not_null")]
    messages: Option<Vec<Phrase>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
enum ConditionStatus {
    #[default]
    #[serde(alias = "true")]
    True,
    #[serde(alias = "false")]
    False,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
struct EventTest {
    reasons: Vec<Glob>,
    #[serde(default, deserialize_with = "not_null")]
    messages: Option<Vec<Phrase>>,
}

/// Refuses a key with no value. Taken for an absent test, it would make its rule match more than it says.
pub fn not_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(value: D) -> Result<Option<T>, D::Error> {
    let test = Option::deserialize(value)?;
    test.map(Some).ok_or_else(|| D::Error::custom("a rule's test has no value; give it one, or leave its key out"))
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RuleFault {
    #[serde(alias = "USER")]
    User,
    #[serde(alias = "INFRASTRUCTURE")]
    Infrastructure,
    #[serde(alias = "UNKNOWN")]
    Unknown,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
enum RuleState {
    #[serde(alias = "FAILED")]
    Failed,
    #[serde(alias = "KILLED")]
    Killed,
}

/// Text to find anywhere in a message, in any case. `*` stands for any run of characters.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
pub struct Phrase(Glob);

impl Phrase {
    /// `message` is in lower case.
    pub fn is_in(&self, message: &str) -> bool {
        self.0.matches(message)
    }
}

impl TryFrom<String> for Phrase {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        if text.trim().is_empty() {
            return Err("an empty message would match every ending");
        }
        Ok(Self(Glob(format!("*{}*", text.to_lowercase()))))
    }
}

/// The configured rules, then the built-in ones. The first that matches decides.
#[derive(Debug)]
pub struct FaultTable(Vec<FaultRule>);

impl FaultTable {
    pub fn built_in() -> Result<Self, String> {
        serde_saphyr::from_str(include_str!("faults.yaml")).map(Self).map_err(|error| error.to_string())
    }

    /// Puts `configured` in front. One that has a built-in rule's name takes that rule's place.
    pub fn add(&mut self, configured: &[FaultRule], is_profile: impl Fn(&str) -> bool) -> Result<(), String> {
        let mut names = HashSet::new();
        let mut added = Vec::new();
        for rule in configured {
            let name = &rule.name;
            check_dns_label(name).map_err(|problem| format!("rule name: {problem}"))?;
            rule.check(&is_profile).map_err(|problem| format!("the rule {name:?} {problem}"))?;
            if !names.insert(name) {
                return Err(format!("the rule {name:?} is given twice"));
            }
            match self.0.iter_mut().find(|built_in| built_in.name == *name) {
                Some(built_in) => *built_in = rule.clone(),
                None => added.push(rule.clone()),
            }
        }
        self.0.splice(..0, added);
        Ok(())
    }

    pub fn reasons(&self) -> impl Iterator<Item = &Reason> {
        self.0.iter().filter_map(|rule| rule.reason.as_ref())
    }

    /// Whether a rule reads what the node says of a device that the work had.
    pub fn reads_devices_of(&self, pod: &Pod, container: &str) -> bool {
        let is_reported = pod.devices().iter().any(|device| device.health != DeviceHealth::Unreported);
        let mut lists =
            self.0.iter().filter(|rule| rule.node_condition.is_some()).filter_map(|rule| rule.devices.as_ref());
        is_reported || lists.any(|names| node_evidence::devices(names, pod, container).next().is_some())
    }

    /// Since when the node has reported a fault for which a crash of this pod would be blamed on its devices.
    pub fn device_failed_since(&self, pod: &Pod, node: &Node) -> Option<Timestamp> {
        if pod.devices().is_empty() {
            return None;
        }
        let (ending, seen) = (EndingFacts::default(), EndedPod { pod, node: Some(node), events: &[], profile: "job" });
        let crash = Verdict::new(Outcome::failed(Reason::Error, Fault::User, "", ""));
        let mut rules = self.0.iter().filter(|rule| rule.devices.is_some());
        let rule = rules.find(|rule| rule.matches(&crash, "", &ending, &seen))?;
        let test = rule.node_condition.as_ref().filter(|_| matches!(rule.fault, RuleFault::Infrastructure))?;
        test.find(&ending, &seen)?.since
    }

    /// The verdict as the first matching rule has it.
    pub fn apply(&self, verdict: Verdict, ending: &EndingFacts<'_>, seen: &EndedPod<'_>) -> Verdict {
        // Whoever cancels a task must not see it retried.
        if verdict.is_success() || verdict.outcome.reason == Reason::Cancelled {
            return verdict;
        }
        let exit_message = ending.exit.map_or("", |exit| &exit.message);
        let message = format!("{}\n{exit_message}\n{}", verdict.outcome.message, ending.detail).to_lowercase();
        match self.0.iter().find(|rule| rule.matches(&verdict, &message, ending, seen)) {
            Some(rule) => rule.rewrite(verdict, ending, seen),
            None => verdict,
        }
    }
}

impl FaultRule {
    /// `message` is in lower case.
    fn matches(&self, verdict: &Verdict, message: &str, ending: &EndingFacts<'_>, seen: &EndedPod<'_>) -> bool {
        let pod = seen.pod;
        let exit_reason = ending.exit.map_or("", |exit| &exit.reason);
        let reasons = [verdict.outcome.reason.as_str(), exit_reason, &pod.reason, ending.holdup];
        let is_recent = |event: &Event| match (event.first_time, event.last_time, ending.time) {
            (Some(first), Some(last), Some(ended)) => {
                time::between(last, ended) <= EVENT_WINDOW && time::between(ended, first) <= EVENT_WINDOW
            }
            _ => true,
        };
        let node_being_deleted = seen.node.is_some_and(|node| node.is_being_deleted);

        passes(&self.profiles, |name| *name == seen.profile)
            && self.selector.as_ref().is_none_or(|selector| selector.matches(&pod.meta.labels))
            && passes(&self.containers, |name| !ending.container.is_empty() && name.matches(ending.container))
            && passes(&self.reasons, |name| reasons.iter().any(|reason| !reason.is_empty() && name.matches(reason)))
            && passes(&self.exit_codes, |code| ending.exit.is_some_and(|exit| exit.code == *code))
            && passes(&self.messages, |phrase| phrase.is_in(message))
            && self.crash_loop.is_none_or(|wanted| wanted == ending.is_crash_loop)
            && self.node_being_deleted.is_none_or(|wanted| wanted == node_being_deleted)
            && self.condition.as_ref().is_none_or(|test| pod.unusual_conditions.iter().any(|it| test.matches(it)))
            && self.event.as_ref().is_none_or(|test| seen.events.iter().any(|it| is_recent(it) && test.matches(it)))
            && self.matches_node(ending, seen)
    }

    fn matches_node(&self, ending: &EndingFacts<'_>, seen: &EndedPod<'_>) -> bool {
        let no_labels = Pairs::default();
        let labels = seen.node.map_or(&no_labels, |node| &node.meta.labels);
        let has_device = |names: &Vec<Glob>| node_evidence::devices(names, seen.pod, ending.container).next().is_some();
        self.node_selector.as_ref().is_none_or(|selector| selector.matches(labels))
            && self.node_condition.as_ref().is_none_or(|test| test.find(ending, seen).is_some())
            && self.devices.as_ref().is_none_or(has_device)
            && (self.unhealthy_devices.is_none() || self.unhealthy_device(ending, seen).is_some())
    }

    /// Tells of the first device that passes the test `unhealthy_devices`.
    fn unhealthy_device(&self, ending: &EndingFacts<'_>, seen: &EndedPod<'_>) -> Option<String> {
        let mut devices = node_evidence::devices(self.unhealthy_devices.as_ref()?, seen.pod, ending.container);
        devices.find_map(|device| match &device.health {
            DeviceHealth::Unhealthy(id) => Some(format!("its device {id} of {} was unhealthy", device.resource)),
            _ => None,
        })
    }

    fn rewrite(&self, mut verdict: Verdict, ending: &EndingFacts<'_>, seen: &EndedPod<'_>) -> Verdict {
        verdict.rule = self.name.as_str().into();
        let outcome = &mut verdict.outcome;
        outcome.fault = match self.fault {
            RuleFault::User => Fault::User,
            RuleFault::Infrastructure => Fault::Infrastructure,
            RuleFault::Unknown => Fault::Unknown,
        };
        outcome.state = match self.state {
            Some(RuleState::Failed) => FinalState::Failed,
            Some(RuleState::Killed) => FinalState::Killed,
            None => outcome.state,
        };
        if let Some(reason) = &self.reason {
            outcome.reason = reason.clone();
        }
        if let Some(note) = &self.note {
            outcome.message = format!("{note}; {}", outcome.message);
        }
        let condition = self.node_condition.as_ref().and_then(|test| test.find(ending, seen));
        for found in
            condition.map(node_evidence::describe_condition).into_iter().chain(self.unhealthy_device(ending, seen))
        {
            outcome.message += &format!("; {found}");
        }
        verdict
    }

    /// Refuses a rule that would match everything or nothing, or that would read like a success.
    fn check(&self, is_profile: impl Fn(&str) -> bool) -> Result<(), String> {
        let lists = [
            ("profiles", self.profiles.as_ref().map(Vec::len)),
            ("containers", self.containers.as_ref().map(Vec::len)),
            ("reasons", self.reasons.as_ref().map(Vec::len)),
            ("exit_codes", self.exit_codes.as_ref().map(Vec::len)),
            ("messages", self.messages.as_ref().map(Vec::len)),
            ("devices", self.devices.as_ref().map(Vec::len)),
            ("unhealthy_devices", self.unhealthy_devices.as_ref().map(Vec::len)),
            ("event.reasons", self.event.as_ref().map(|test| test.reasons.len())),
            ("event.messages", self.event.as_ref().and_then(|test| test.messages.as_ref()).map(Vec::len)),
            ("condition.reasons", self.condition.as_ref().and_then(|test| test.reasons.as_ref()).map(Vec::len)),
            ("condition.messages", self.condition.as_ref().and_then(|test| test.messages.as_ref()).map(Vec::len)),
        ];
        if let Some((key, _)) = lists.iter().find(|(_, length)| *length == Some(0)) {
            return Err(format!("has an empty `{key}`, so it would never match"));
        }
        if self.node_condition.as_ref().is_some_and(NodeConditionTest::has_empty_list) {
            return Err("has an empty list in `node_condition`, so it would never match".into());
        }
        let has_other_test = self.selector.is_some()
            || self.node_selector.is_some()
            || self.node_condition.is_some()
            || self.condition.is_some()
            || self.crash_loop.is_some()
            || self.node_being_deleted.is_some();
        if !has_other_test && lists.iter().all(|(_, length)| length.is_none()) {
            return Err("tests nothing; give it `exit_codes`, `reasons`, `messages`, `event` or another test".into());
        }
        if let Some(unknown) = self.profiles.iter().flatten().find(|name| !is_profile(name)) {
            return Err(format!("names the profile {unknown:?}, which does not exist"));
        }
        let mut event_reasons = self.event.iter().flat_map(|test| &test.reasons);
        if let Some(Glob(reason)) = event_reasons.find(|reason| !Event::is_watched(&reason.0)) {
            return Err(format!("names the Event {reason}, which podherd does not watch, so it would never match"));
        }
        if let Some(test) = &self.condition
            && Condition::OF_EVERY_START.contains(&test.r#type.as_str())
        {
            return Err(format!(
                "names the condition {}, which podherd does not keep, so it would never match",
                test.r#type
            ));
        }
        let reads_as_success =
            |reason: &Reason| ["Completed", "Succeeded"].iter().any(|it| it.eq_ignore_ascii_case(reason.as_str()));
        match &self.reason {
            Some(reason) if reads_as_success(reason) => {
                Err(format!("has the reason {reason}, but no rule can make a success"))
            }
            Some(reason) if !is_one_word(reason.as_str()) => {
                Err("needs a `reason` of at most 64 letters and digits, such as TemporaryFailure".into())
            }
            _ => Ok(()),
        }
    }
}

impl ConditionTest {
    fn matches(&self, condition: &Condition) -> bool {
        condition.kind == self.r#type
            && condition.is_true == (self.status == ConditionStatus::True)
            && passes(&self.reasons, |reason| reason.matches(&condition.reason))
            && passes(&self.messages, |phrase| phrase.is_in(&condition.message.to_lowercase()))
    }
}

impl EventTest {
    fn matches(&self, event: &Event) -> bool {
        // Only `explain` ever has the others, and it has to say what a server would.
        Event::is_watched(&event.reason)
            && self.reasons.iter().any(|reason| reason.matches(&event.reason))
            && passes(&self.messages, |phrase| phrase.is_in(&event.message.to_lowercase()))
    }
}

/// A test that the rule leaves out passes.
pub fn passes<T>(test: &Option<Vec<T>>, matches: impl Fn(&T) -> bool) -> bool {
    test.as_ref().is_none_or(|items| items.iter().any(matches))
}

fn is_one_word(text: &str) -> bool {
    (1..=64).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_rules_pass_the_checks_for_configured_ones() {
        let built_in = FaultTable::built_in().unwrap();
        assert_eq!(FaultTable(Vec::new()).add(&built_in.0, |_| true), Ok(()));
    }
}
