//! Which tasks and Jobs are tries of the same work.

use std::collections::BTreeMap;

use ring::digest;

use super::{
    Kind, Snapshot,
    schedulers::{Markings, RUNS},
};
use crate::{api::TaskState, model::Text};

/// What a task or a Job has to do with others. Names are kept as digests, which include the namespace.
#[derive(Clone, Debug, Default)]
pub struct Lineage {
    /// One run of some work, with all its pods and tries. It fails at most once.
    pub run: Option<i64>,
    /// One place in that run, such as a rank. Whatever takes the place later is a retry.
    pub slot: Option<i64>,
    pub standing: Standing,
    /// In milliseconds.
    pub created: i64,
    /// The UID of a task's Job, or of the task that decided a Job. Empty where there is none.
    pub related: Text,
}

/// What a failure means for its run. The numbers are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::FromRepr)]
#[repr(u8)]
pub enum Standing {
    /// The run's name may come back for another run, so only a prompt successor is a retry.
    #[default]
    NamedRun = 0,
    /// The run has an ID, so a successor is a retry however late it comes.
    UniqueRun = 1,
    /// Nothing: it is a worker that its run replaces, or a Job that completed before podherd could vouch for it.
    NeverFinal = 2,
}

impl Lineage {
    pub fn of(work: &Snapshot) -> Self {
        let mut lineage = Self { created: work.created.as_millisecond(), ..Self::default() };
        let mut attributes = BTreeMap::new();
        if work.kind == Kind::Job {
            lineage.related = work.job_without_labels().deciding_task_uid.into();
        } else {
            let task = work.task_without_labels();
            if !task.job_uid.is_empty() {
                let index = task.job_index.unwrap_or(-1).to_string();
                lineage.related = work.owner.clone();
                return lineage.in_run(work, &[&task.job_uid], &[&index], Standing::UniqueRun);
            }
            attributes = task.attributes;
        }

        let labels = work.labels();
        let markings = Markings { labels: &labels, attributes: &attributes, name: &work.name, prefers_labels: true };
        if let Some((run, name)) = RUNS.iter().find_map(|run| Some((run, markings.fill(run.name)?))) {
            let place = markings.fill(run.place).unwrap_or_default();
            let name = Vec::from_iter(name.iter().map(|part| &**part).chain([run.scheduler]));
            let place = Vec::from_iter(place.iter().map(|part| &**part).chain([&*work.profile]));
            lineage = lineage.in_run(work, &name, &place, run.standing);
        } else if work.key != work.name {
            lineage = lineage.in_run(work, &[&work.profile, &work.key], &[], Standing::NamedRun);
        }
        if markings.is_replaceable_worker() || work.predates_podherd && work.state == TaskState::Lost {
            lineage.standing = Standing::NeverFinal;
            lineage.slot = None;
        }
        lineage
    }

    fn in_run(self, work: &Snapshot, name: &[&str], place: &[&str], standing: Standing) -> Self {
        let run = [&[&*work.namespace], name].concat();
        Self { run: Some(digest_of(&run)), slot: Some(digest_of(&[&run, place].concat())), standing, ..self }
    }
}

fn digest_of(parts: &[&str]) -> i64 {
    let mut context = digest::Context::new(&digest::SHA256);
    for part in parts {
        context.update(part.as_bytes());
        // No text in UTF-8 has this byte.
        context.update(&[0xff]);
    }
    context.finish().as_ref().first_chunk().map_or(0, |first| i64::from_be_bytes(*first))
}
