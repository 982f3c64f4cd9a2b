//! Finding the runs that had ended when this replica first saw their CronJob.
//!
//! The history has no index by CronJob. So it is read backward once for all of them, and each drops out of the search
//! as soon as it has what it needs.

use std::{collections::BTreeSet, sync::Arc};

use jiff::Timestamp;

use super::{Followed, Workloads};
use crate::{
    api::TaskState,
    cron::Runs,
    error::Result,
    model::CronJob,
    search::{Criteria, Order, Page, Position},
    work::Kind,
};

const PAGE_SIZE: usize = 500;

impl Workloads {
    pub(super) async fn recall(&self) -> Result<()> {
        let _alone = self.recalling.lock().await;
        let new = self.still_to_recall(|_| true);
        if new.is_empty() {
            return Ok(());
        }
        self.view.health().borrow().require_store()?;
        let uids = BTreeSet::from_iter(new.iter().map(|cron_job| &*cron_job.meta.uid));
        self.read_backward(&uids, &TaskState::UNSUCCESSFUL, Runs::lacks_failure_from).await?;
        self.read_backward(&uids, &[TaskState::Succeeded], Runs::lacks_success_from).await?;
        for known in self.memory.lock().cron_jobs.values_mut() {
            known.is_recalled |= uids.contains(&*known.cron_job.meta.uid);
        }
        Ok(())
    }

    async fn read_backward(
        &self,
        uids: &BTreeSet<&str>,
        states: &[TaskState],
        lacks_run_from: fn(&Runs, Timestamp) -> bool,
    ) -> Result<()> {
        let mut after: Option<Position> = None;
        loop {
            let reached = after.as_ref().and_then(|last| Timestamp::from_millisecond(last.time).ok());
            let wanted = self.still_to_recall(|known| {
                uids.contains(&*known.cron_job.meta.uid) && reached.is_none_or(|time| lacks_run_from(&known.runs, time))
            });
            let Some(oldest) = wanted.iter().map(|it| it.meta.created.unwrap_or_default()).min() else { return Ok(()) };
            let criteria = Criteria {
                kind: Kind::Job,
                namespaces: wanted.iter().map(|it| it.meta.namespace.clone()).collect(),
                cron_jobs: wanted.iter().map(|it| it.meta.name.clone()).collect(),
                states: states.iter().copied().collect(),
                ended: Some(oldest.as_millisecond()..i64::MAX),
                ..Criteria::default()
            };
            let page = Page { order: Order::NewestFirst, after, limit: PAGE_SIZE, max_bytes: 8 << 20 };
            let found = self.searcher.page("podherd", criteria, page).await?;
            let Some(last) = found.last() else { return Ok(()) };
            after = Some(Position::of(last));
            let mut memory = self.memory.lock();
            found.iter().for_each(|run| memory.note(run));
        }
    }

    fn still_to_recall(&self, is_wanted: impl Fn(&Followed) -> bool) -> Vec<Arc<CronJob>> {
        let memory = self.memory.lock();
        let wanted = memory.cron_jobs.values().filter(|known| !known.is_recalled && is_wanted(known));
        wanted.map(|known| known.cron_job.clone()).collect()
    }
}
