//! The gaps of docs/history.md, checked against what a fault run's final reports lack and what really happened.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use jiff::Timestamp;
use podherd::api::TaskState;
use rangemap::RangeSet;

use super::{
    promises::{Checked, Checker, require},
    record::{Life, NamedGap, Record, Report, Verdict},
};

pub const OF_REPORTS: [(&str, Checker); 2] = [("gaps admitted", gaps_admitted), ("gaps warranted", gaps_warranted)];

/// A gap may begin this much early, since an ending takes a moment to be reported.
const REPORTING_DELAY: Duration = Duration::from_secs(10);

/// Every ending that a report lacks lies in one of its gaps. A summary has the list's counts and gaps.
pub fn gaps_admitted(record: &Record) -> Checked {
    for report @ Report { author, verdicts, gaps, summary } in &record.reports {
        for Life { name, ended, .. } in lacking(record, report) {
            let ended = ended.as_ref().ok_or_else(|| format!("{name} never ended"))?;
            let is_admitted = gaps.iter().any(|gap| gap.span.start <= ended.end && ended.start < gap.span.end);
            require!(is_admitted, "{author} lacks the ending of {name} at {ended:?}, and has only the gaps {gaps:?}");
        }
        let Some(summary) = summary else { continue };
        let mut counts = BTreeMap::new();
        for Verdict(task) in verdicts.values() {
            *counts.entry(task.state().label().to_owned()).or_default() += 1;
        }
        require!(summary.counts == counts, "{author} counts {:?}, and lists {counts:?}", summary.counts);
        require!(summary.gaps == *gaps, "{author} counts with the gaps {:?}, and lists with {gaps:?}", summary.gaps);
    }
    require!(record.reports.iter().any(|report| !report.verdicts.is_empty()), "no ending was reported");
    Ok(())
}

/// Each gap is for a blackout or for the time before the run. So a run without faults has none after its start.
pub fn gaps_warranted(record: &Record) -> Checked {
    let blackouts = record.blackouts.iter().map(|blackout| blackout.span.clone());
    let unwatched: Vec<Range<Timestamp>> = blackouts.chain([Timestamp::MIN + REPORTING_DELAY..record.began]).collect();
    let allowed = RangeSet::from_iter(unwatched.iter().map(|span| span.start - REPORTING_DELAY..span.end));
    for Report { author, gaps, .. } in &record.reports {
        for gap @ NamedGap { span, .. } in gaps {
            let watched = allowed.gaps(span).next();
            require!(watched.is_none(), "{author} has {gap:?}, though a replica was watching in {watched:?}");
            let has_cause = unwatched.iter().any(|unwatched| unwatched.contains(&span.end));
            require!(has_cause, "{author} has {gap:?}, which ends at a time when nothing was lost");
        }
    }
    require!(!record.reports.is_empty(), "there was no report");
    Ok(())
}

/// The lives that a report does not have, or has only as having vanished.
pub fn lacking<'a>(record: &'a Record, report: &'a Report) -> impl Iterator<Item = &'a Life> {
    // podherd saw an unverified Job end. What it missed is a pod's ending.
    let has_vanished = |Verdict(task): &Verdict| task.state() == TaskState::Lost && task.reason != "Unverified";
    record.lives.iter().filter(move |(uid, _)| report.verdicts.get(*uid).is_none_or(has_vanished)).map(|(_, life)| life)
}
