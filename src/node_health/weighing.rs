//! Whether a node is to blame for its failures, and whether a marked one has recovered.
//!
//! This is a cumulative-sum test. Going back from the node's newest task, each adds the logarithm of how much likelier
//! its result is on a bad node than on a sound one. A failure of reliable work adds much, one of broken work nothing,
//! and a success takes some away. The highest sum on the way is the evidence.

use std::{hash::Hash, time::Duration};

use foldhash::{HashMap, HashSet};
use jiff::Timestamp;

use super::{
    detector::Case,
    marks::{Failing, Pattern},
    node_log::{MIN_FAILURES, MIN_OWNERS, Trial, Trouble},
    origin::GroupId,
    peers::{Baseline, Peer, Peers},
    sign::Symptom,
};
use crate::model::{counted, time};

/// The share of its tasks that a bad node is taken to fail.
const BAD_RATE: f64 = 0.8;
/// The evidence that makes a node failing: odds of three million to one.
const ENOUGH: f64 = 15.0;
/// With only a few tasks to compare, such odds take long. So this many failures in a row also do, beside as many
/// successes and no failure elsewhere.
const CLEAN_SPLIT: usize = 8;
/// One owner's failures often have one cause, so together they weigh no more than this.
const MOST_OF_ONE_OWNER: f64 = ENOUGH / 2.0;
/// What it takes for an owner to be one of the several.
const LEAST_OF_AN_OWNER: f64 = 0.5;
/// What the other tenants have to add to the one that adds most: odds of a thousand to one.
const ENOUGH_OF_OTHER_TENANTS: f64 = 7.0;
/// Other nodes are judged by at least this much time, since a success takes longer to show than a failure.
const SHORTEST_VOTE: Duration = Duration::from_secs(10);
/// How many successes in a row show that a node has recovered.
const SUCCESSES_TO_RECOVER: usize = 5;
/// How long a task has to run to count as one of those, unless the node's trouble was with starting.
const RUN_TO_RECOVER: Duration = Duration::from_secs(300);
/// Added to a run time that is compared with others, since timestamps have whole seconds.
const RUN_TIME_MARGIN: Duration = Duration::from_secs(2);

/// A node's tasks fail, and the same work does well elsewhere.
#[derive(Clone, Debug, PartialEq)]
pub struct Suspicion {
    pub pattern: Pattern,
    /// The evidence in words. It names no namespace and no owner.
    pub account: String,
    /// Nearly all of it comes from one tenant, and others use such nodes too. That is not enough to act on.
    pub lacks_witness: bool,
}

/// The narrowest group that shows a failed task's work to be sound on other nodes.
#[derive(Clone, Copy, PartialEq)]
enum Voucher {
    Owner,
    Family,
    Tenant,
}

impl Voucher {
    /// The lowest failure rate that is believed on its word.
    fn least_rate(self) -> f64 {
        match self {
            Self::Owner => 0.02,
            Self::Family => 0.05,
            Self::Tenant => 0.12,
        }
    }
}

/// One of the node's tasks, and what it adds to the evidence.
struct Weighed<'a> {
    trial: &'a Trial,
    weight: f64,
    /// Only for a failure that adds something.
    voucher: Option<Voucher>,
}

/// One node, beside the others.
pub struct Weighing<'a> {
    case: &'a Case,
    all_peers: &'a Peers<'a>,
    peers: Vec<Peer<'a>>,
    /// A task that has run this long has outlasted those that fail here, and counts as a success.
    proof: Duration,
    baseline: Baseline,
    now: Timestamp,
}

impl<'a> Weighing<'a> {
    pub fn new(case: &'a Case, all_peers: &'a Peers<'a>) -> Self {
        let now = all_peers.now;
        let run_time = |trial: &Trial| {
            let failed = trial.trouble()?.at.unwrap_or(now);
            Some(time::between(trial.started.unwrap_or(failed), failed))
        };
        let mut run_times = Vec::from_iter(case.log.trials(now).filter_map(run_time));
        run_times.sort();
        let median = run_times.get(run_times.len() / 2).copied().unwrap_or_default();
        let proof = median * 3 + RUN_TIME_MARGIN;
        let peers = all_peers.of(&case.log);
        Self { case, all_peers, baseline: Baseline::new(&peers, proof, now), peers, proof, now }
    }

    /// What the tasks for which `counts` holds say against the node, if that is enough.
    pub fn suspicion(&self, counts: impl Fn(&Trial) -> bool) -> Option<Suspicion> {
        let span = self.worst_span(counts);
        let failures = Vec::from_iter(span.iter().filter(|it| it.voucher.is_some()));
        let by_owner = sums(failures.iter().map(|it| (it.trial.origin.owner, it.weight)));
        let total: f64 = span.iter().map(|it| it.weight).sum();
        let owners = by_owner.values().filter(|weight| **weight >= LEAST_OF_AN_OWNER).count();
        let failure_count = span.iter().filter_map(|it| it.trial.trouble()).count();
        if failure_count < MIN_FAILURES || owners < MIN_OWNERS {
            return None;
        }
        let peers = self.peers_of(&failures);
        let has_only_failed = failures.len() >= CLEAN_SPLIT && failure_count == span.len();
        if total < ENOUGH && !(has_only_failed && self.have_only_passed(&peers)) {
            return None;
        }
        if self.fails_elsewhere_too(&failures, &peers) {
            return None;
        }

        let (tenant, its_weight) = heaviest(span.iter().map(|it| (it.trial.origin.tenant, it.weight)))?;
        let has_witness = total - its_weight >= ENOUGH_OF_OTHER_TENANTS;
        let lacks_witness = !has_witness && !self.all_peers.is_alone(tenant, self.case);
        let others_do_well = span.iter().any(|it| it.trial.origin.tenant != tenant && it.weight < 0.0);
        if lacks_witness && others_do_well {
            return None;
        }
        let troubles = Vec::from_iter(failures.iter().filter_map(|it| it.trial.trouble()));
        let pattern = Pattern::of(&Vec::from_iter(troubles.iter().map(|trouble| trouble.symptom)));
        let account = format!("{}. {}.", describe_span(&span, pattern, &troubles), self.describe_peers(&peers));
        Some(Suspicion { pattern, account, lacks_witness })
    }

    /// Whether the node's latest tasks have succeeded, apart from work that fails anywhere.
    pub fn has_recovered(&self, failing: &Failing) -> bool {
        let is_telling = |trial: &&Trial| trial.trouble().is_some() && self.baseline.failure_rate(trial.origin) <= 0.5;
        let proof =
            if failing.pattern == Pattern::CannotStart { RUN_TIME_MARGIN } else { self.proof.max(RUN_TO_RECOVER) };
        let is_new_success = |trial: &&Trial| {
            trial.has_passed(proof, self.now) && failing.since <= trial.started.unwrap_or(trial.placed)
        };
        let trials = self.case.log.trials(self.now);
        let successes = trials.clone().take_while(|trial| !is_telling(trial)).filter(is_new_success).count();
        // Where all that was held up has started, there is nothing left to outweigh.
        successes >= SUCCESSES_TO_RECOVER.min(trials.filter_map(Trial::trouble).count() + 1)
    }

    /// Whether most nodes that have had such work since `since` fail it too.
    pub fn is_one_of_many(&self, since: Timestamp) -> bool {
        let decided = self.peers.iter().filter(|peer| since <= peer.trial.placed && !peer.trial.is_under_way());
        let nodes = HashMap::from_iter(decided.map(|peer| (peer.node, peer.is_in_a_streak)));
        let failing = nodes.values().filter(|is_in_a_streak| **is_in_a_streak).count();
        failing >= 2 && 2 * failing > nodes.len()
    }

    /// The node's latest tasks, as far back as gives the most evidence.
    fn worst_span(&self, counts: impl Fn(&Trial) -> bool) -> Vec<Weighed<'a>> {
        let is_undecided =
            |trial: &&Trial| trial.failure(self.now).is_none() && !trial.has_passed(self.proof, self.now);
        let trials = self.case.log.trials(self.now).filter(|trial| counts(trial)).skip_while(is_undecided);
        let mut scales = Scales::new(self.baseline.clone());
        let mut span = Vec::new();
        let (mut sum, mut highest, mut length) = (0.0, 0.0, 0);
        for trial in trials {
            let weighed = match trial.failure(self.now) {
                Some(trouble) => scales.weigh_failure(trial, trouble),
                None if trial.trouble().is_some() => continue,
                // Also a task that is still under way. Otherwise only those that fail fast would be counted.
                None => scales.weigh_success(trial),
            };
            sum += weighed.weight;
            span.push(weighed);
            if sum > highest {
                (highest, length) = (sum, span.len());
            }
        }
        span.truncate(length);
        span
    }

    /// The tasks elsewhere that these failures were compared with.
    fn peers_of(&self, failures: &[&Weighed<'_>]) -> Vec<Peer<'a>> {
        let group = |it: &&Weighed<'_>| match it.voucher {
            Some(Voucher::Tenant) => it.trial.origin.tenant,
            _ => it.trial.origin.family,
        };
        let groups = HashSet::from_iter(failures.iter().map(group));
        let is_alike = |peer: &&Peer<'_>| peer.trial.origin.groups().iter().any(|group| groups.contains(group));
        self.peers.iter().filter(is_alike).copied().collect()
    }

    fn have_only_passed(&self, peers: &[Peer<'_>]) -> bool {
        peers.iter().all(|peer| peer.trial.trouble().is_none())
            && peers.iter().filter(|peer| peer.trial.has_passed(self.proof, self.now)).count() >= CLEAN_SPLIT
    }

    /// Failure rates are slow to show a fault that has just begun everywhere. So each node also has a vote, by the
    /// tasks of that kind that it has had since these failures began.
    fn fails_elsewhere_too(&self, failures: &[&Weighed<'_>], peers: &[Peer<'_>]) -> bool {
        // The oldest quarter may be stray failures from before the fault.
        let placed = failures.iter().rev().nth(failures.len() / 4).map_or(self.now, |it| it.trial.placed);
        let began = placed.min(time::before(self.now, SHORTEST_VOTE));
        let is_of_the_time = |peer: &&Peer<'_>| match peer.trial.trouble() {
            Some(trouble) => trouble.at.is_none_or(|at| began <= at),
            None => began <= peer.trial.placed && peer.trial.has_passed(self.proof, self.now),
        };
        let mut by_node: HashMap<&str, Vec<&Trial>> = HashMap::default();
        for peer in peers.iter().filter(is_of_the_time) {
            by_node.entry(peer.node).or_default().push(peer.trial);
        }
        // Tasks that still run may be about to fail, so a third is enough.
        let has_failed = |trial: &&&Trial| trial.trouble().is_some();
        let fails_too = |trials: &&Vec<&Trial>| {
            let newest = trials.iter().max_by_key(|trial| trial.placed);
            newest.as_ref().is_some_and(has_failed) || 3 * trials.iter().filter(has_failed).count() >= trials.len()
        };
        let failing = by_node.values().filter(fails_too).count();

        // While a registry is down, the nodes that have the image still do well.
        let cannot_pull = |trial: &Trial| trial.trouble().is_some_and(|it| it.symptom == Symptom::CannotPull);
        let is_the_registry = failures.iter().any(|it| cannot_pull(it.trial))
            && by_node.values().flatten().any(|trial| cannot_pull(trial));
        is_the_registry || failing > 0 && 2 * failing >= by_node.len()
    }

    fn describe_peers(&self, peers: &[Peer<'_>]) -> String {
        let is_decided = |trial: &Trial| trial.trouble().is_some() || trial.has_passed(self.proof, self.now);
        let decided = Vec::from_iter(peers.iter().filter(|peer| !peer.is_in_a_streak && is_decided(peer.trial)));
        let nodes = counted(HashSet::from_iter(decided.iter().map(|peer| peer.node)).len(), "other node");
        let failures = decided.iter().filter_map(|peer| peer.trial.trouble()).count();
        format!("On {nodes}, {failures} of {} went wrong", counted(decided.len(), "such task"))
    }
}

/// Gives each of a node's tasks its weight, in view of those before it.
struct Scales {
    /// It takes in the node's own tasks too, so that a rate which rests on few tasks soon stops being a surprise.
    baseline: Baseline,
    by_owner: HashMap<GroupId, f64>,
    counted_once: HashSet<GroupId>,
}

impl Scales {
    fn new(baseline: Baseline) -> Self {
        Self { baseline, by_owner: HashMap::default(), counted_once: HashSet::default() }
    }

    fn weigh_success<'a>(&mut self, trial: &'a Trial) -> Weighed<'a> {
        self.baseline.count(trial);
        Weighed { trial, weight: (1.0 - BAD_RATE).ln(), voucher: None }
    }

    fn weigh_failure<'a>(&mut self, trial: &'a Trial, trouble: &Trouble) -> Weighed<'a> {
        let nothing = Weighed { trial, weight: 0.0, voucher: None };
        let Some(voucher) = self.voucher_for(trial, trouble) else { return nothing };
        let rate = self.baseline.failure_rate(trial.origin).max(voucher.least_rate());
        self.baseline.count(trial);
        let of_owner = self.by_owner.entry(trial.origin.owner).or_default();
        let weight = (BAD_RATE / rate).ln().min(MOST_OF_ONE_OWNER - *of_owner);
        if weight <= 0.0 {
            return nothing;
        }
        *of_owner += weight;
        Weighed { trial, weight, voucher: Some(voucher) }
    }

    /// An owner or a family that is not seen to do well elsewhere may be broken, or pinned to this node. So only one of
    /// its failures counts, on the word of the next larger group.
    fn voucher_for(&mut self, trial: &Trial, trouble: &Trouble) -> Option<Voucher> {
        let origin = trial.origin;
        let was_sound = |group| self.baseline.was_sound(group, trial, trouble);
        if was_sound(origin.owner) {
            Some(Voucher::Owner)
        } else if was_sound(origin.family) {
            self.counted_once.insert(origin.owner).then_some(Voucher::Family)
        } else if was_sound(origin.tenant) {
            self.counted_once.insert(origin.family).then_some(Voucher::Tenant)
        } else {
            None
        }
    }
}

fn describe_span(span: &[Weighed<'_>], pattern: Pattern, troubles: &[&Trouble]) -> String {
    let failed = Vec::from_iter(span.iter().map(|it| it.trial).filter(|trial| trial.trouble().is_some()));
    let owners = counted(HashSet::from_iter(failed.iter().map(|trial| trial.origin.owner)).len(), "owner");
    let tenants = counted(HashSet::from_iter(failed.iter().map(|trial| trial.origin.tenant)).len(), "namespace");
    let reasons = troubles.iter().map(|trouble| trouble.reason.as_str()).filter(|reason| !reason.is_empty());
    let reason = heaviest(reasons.map(|reason| (reason, 1.0))).map(|(reason, _)| format!(" ({reason})"));
    let how = format!("{}{}", pattern.describe(), reason.unwrap_or_default());
    format!("{} of its last {} tasks {how}, from {owners} in {tenants}", failed.len(), span.len())
}

fn sums<K: Eq + Hash>(weights: impl Iterator<Item = (K, f64)>) -> HashMap<K, f64> {
    let mut sums = HashMap::default();
    for (key, weight) in weights {
        *sums.entry(key).or_default() += weight;
    }
    sums
}

fn heaviest<K: Eq + Hash>(weights: impl Iterator<Item = (K, f64)>) -> Option<(K, f64)> {
    sums(weights).into_iter().max_by(|(_, one), (_, other)| one.total_cmp(other))
}
