//! How each of a cluster's watches is doing.

use std::collections::BTreeMap;

use jiff::Timestamp;

use crate::{
    cluster::{ApiError, wire::Kind},
    error::{Error, Result},
    model::{Budget, Event, Node, Pod, Service, Version},
};

/// One informer: a kind's plural, and its namespace unless it covers all.
pub type Source = (&'static str, Option<String>);

#[derive(Clone, Debug)]
pub struct Health {
    sources: BTreeMap<Source, Watch>,
    is_synced: bool,
    pub kubernetes_version: String,
}

#[derive(Clone, Debug)]
struct Watch {
    has_listed: bool,
    problem: Option<ApiError>,
    last_heard: Timestamp,
    reached: Version,
}

impl Health {
    pub(super) fn new(namespaces: &[String]) -> Self {
        let is_confined = !namespaces.is_empty();
        let scopes = if is_confined { namespaces.iter().cloned().map(Some).collect() } else { vec![None] };
        let scoped = |kind| scopes.iter().map(move |scope| (kind, scope.clone()));
        // Only a drain reads budgets, and a confined podherd does not drain.
        let whole = [(Node::PLURAL, None)].into_iter().chain((!is_confined).then_some((Budget::PLURAL, None)));
        let sources = [Pod::PLURAL, Event::PLURAL, Service::PLURAL].into_iter().flat_map(scoped).chain(whole);
        let watch =
            Watch { has_listed: false, problem: None, last_heard: Timestamp::now(), reached: Version::default() };
        Self {
            sources: sources.map(|source| (source, watch.clone())).collect(),
            is_synced: false,
            kubernetes_version: String::new(),
        }
    }

    /// The first lists are complete, and stored.
    pub fn is_synced(&self) -> bool {
        self.is_synced
    }

    /// Synced, and the watch on pods is up.
    pub fn is_live(&self) -> bool {
        self.is_synced && self.is_up::<Pod>()
    }

    pub fn is_up<K: Kind>(&self) -> bool {
        self.watches::<K>().all(Watch::is_up)
    }

    /// When the pods were last known to be current. `None` while they are.
    pub fn stale_since(&self) -> Option<Timestamp> {
        self.watches::<Pod>().filter(|watch| !self.is_synced || !watch.is_up()).map(|watch| watch.last_heard).min()
    }

    /// The cluster has not synced, and a failure is why.
    pub fn is_failing_to_sync(&self) -> bool {
        !self.is_synced && self.essential_problem().is_some()
    }

    pub fn problems(&self) -> impl Iterator<Item = String> {
        self.sources.iter().filter_map(|((kind, _), watch)| Some(format!("{kind}: {}", watch.problem.as_ref()?)))
    }

    /// Each kind's plural, and whether all its watches are up.
    pub fn kinds(&self) -> BTreeMap<&'static str, bool> {
        let mut kinds = BTreeMap::new();
        for ((kind, _), watch) in &self.sources {
            *kinds.entry(*kind).or_insert(true) &= watch.is_up();
        }
        kinds
    }

    pub fn require_synced(&self) -> Result<()> {
        match self.essential_problem() {
            _ if self.is_synced => Ok(()),
            Some(problem) => {
                Err(Error::unavailable("NOT_SYNCED", format!("podherd has not synced with the cluster: {problem}")))
            }
            None => Err(Error::unavailable("NOT_SYNCED", "podherd has not synced with the cluster yet")),
        }
    }

    /// Fails unless the cache's objects of this kind are current.
    pub fn require<K: Kind>(&self) -> Result<()> {
        self.require_synced()?;
        match self.watches::<K>().find(|watch| !watch.is_up()).map(|watch| &watch.problem) {
            None => Ok(()),
            Some(Some(problem)) if problem.code() == Some(403) => Err(problem.clone().into()),
            Some(problem) => {
                let cause = problem.as_ref().map_or("it is starting".into(), ToString::to_string);
                Err(Error::unavailable("CACHE_STALE", format!("podherd's watch on {} is down: {cause}", K::PLURAL)))
            }
        }
    }

    pub(super) fn scopes<K: Kind>(&self) -> Vec<Option<String>> {
        self.sources.keys().filter(|(kind, _)| *kind == K::PLURAL).map(|(_, scope)| scope.clone()).collect()
    }

    /// The version up to which the pods of this scope have been passed on.
    pub(super) fn reached(&self, scope: &Option<String>) -> Option<&Version> {
        self.sources.get(&(Pod::PLURAL, scope.clone())).map(|watch| &watch.reached)
    }

    pub(super) fn has_listed<K: Kind>(&self) -> bool {
        self.watches::<K>().all(|watch| watch.has_listed)
    }

    /// Events are listed before the first verdict. The other kinds get one try, as tasks can do without them.
    pub(super) fn is_ready_for_pods(&self) -> bool {
        let mut others = self.sources.iter().filter(|((kind, _), _)| *kind != Pod::PLURAL);
        self.has_listed::<Event>() && others.all(|(_, watch)| watch.has_listed || watch.problem.is_some())
    }

    pub(super) fn set_synced(&mut self) {
        self.is_synced = true;
    }

    /// Notes that `source` works. Returns whether that is news.
    pub(super) fn heard(&mut self, source: &Source, listed: bool, reached: Version, now: Timestamp) -> bool {
        let Some(watch) = self.sources.get_mut(source) else { return false };
        let was_up = watch.is_up();
        *watch = Watch { has_listed: watch.has_listed || listed, problem: None, last_heard: now, reached };
        watch.is_up() != was_up
    }

    pub(super) fn failed(&mut self, source: &Source, problem: ApiError) {
        if let Some(watch) = self.sources.get_mut(source) {
            watch.problem = Some(problem);
        }
    }

    pub(super) fn has_problem(&self, is_it: impl Fn(&Source, &ApiError) -> bool) -> bool {
        self.sources.iter().any(|(source, watch)| watch.problem.as_ref().is_some_and(|problem| is_it(source, problem)))
    }

    fn essential_problem(&self) -> Option<&ApiError> {
        self.watches::<Pod>().chain(self.watches::<Event>()).find_map(|watch| watch.problem.as_ref())
    }

    fn watches<K: Kind>(&self) -> impl Iterator<Item = &Watch> {
        self.sources.iter().filter(|((kind, _), _)| *kind == K::PLURAL).map(|(_, watch)| watch)
    }
}

impl Watch {
    fn is_up(&self) -> bool {
        self.has_listed && self.problem.is_none()
    }
}
