//! `batch/v1` Job. Tags are those of Kubernetes' `generated.proto`.

use super::{
    DecodeError, Decoder, Encoded, WireObject,
    field::{Str, Time, messages},
    meta::{ObjectMeta, text},
    pod::Condition,
};
use crate::model;

messages! {
    Job {
        1 => metadata: ObjectMeta<'a>,
        2 => spec: JobSpec<'a>,
        3 => status: JobStatus<'a>,
    }
    JobSpec {
        1 => parallelism: Option<i32>,
        2 => completions: Option<i32>,
        7 => backoff_limit: Option<i32>,
        9 => completion_mode: Str<'a>,
        10 => suspend: bool,
        11 => pod_failure_policy: FailurePolicy<'a>,
        12 => backoff_limit_per_index: Option<i32>,
        15 => managed_by: Str<'a>,
        16 => success_policy: SuccessPolicy<'a>,
    }
    FailurePolicy {
        1 => rules: Vec<FailureRule<'a>>,
    }
    FailureRule {
        1 => action: Str<'a>,
        2 => on_exit_codes: Option<ExitCodePattern<'a>>,
        3 => on_pod_conditions: Vec<ConditionPattern<'a>>,
    }
    ExitCodePattern {
        1 => container_name: Str<'a>,
        2 => operator: Str<'a>,
        3 => values: Vec<i32>,
    }
    ConditionPattern {
        1 => r#type: Str<'a>,
        2 => status: Str<'a>,
    }
    SuccessPolicy {
        1 => rules: Vec<SuccessRule<'a>>,
    }
    SuccessRule {
        1 => succeeded_indexes: Str<'a>,
        2 => succeeded_count: Option<i32>,
    }
    JobStatus {
        1 => conditions: Vec<Condition<'a>>,
        2 => start_time: Time,
        4 => active: i32,
        5 => succeeded: i32,
        6 => failed: i32,
        8 => uncounted_terminated_pods: UncountedPods<'a>,
        9 => ready: i32,
    }
    UncountedPods {
        1 => succeeded: Vec<Str<'a>>,
        2 => failed: Vec<Str<'a>>,
    }
}

impl WireObject for model::Job {
    const API: &'static str = "/apis/batch/v1";

    fn decode(encoded: &Encoded<'_>, decoder: &Decoder) -> Result<Self, DecodeError> {
        let Job { metadata, spec, status, .. } = encoded.0.read()?;
        let uncounted = &status.uncounted_terminated_pods;
        Ok(Self {
            meta: decoder.bound_labels(metadata.reduce(|annotation| annotation.starts_with("podherd.dev/"))),
            has_generated_name: metadata.has_generated_name(),
            deleted_at: metadata.deletion_timestamp.get(),
            controller: metadata.controller().map(Box::new),

            parallelism: spec.parallelism.unwrap_or(1),
            goal: model::Goal {
                completions: spec.completions,
                is_indexed: &*spec.completion_mode == "Indexed",
                rules: spec.success_policy.rules.iter().map(SuccessRule::reduce).collect::<Result<_, _>>()?,
            },
            is_suspended: spec.suspend,
            is_managed_elsewhere: !matches!(&*spec.managed_by, "" | "kubernetes.io/job-controller"),
            backoff_limit: spec.backoff_limit,
            backoff_limit_per_index: spec.backoff_limit_per_index,
            failure_rules: spec.pod_failure_policy.rules.iter().map(FailureRule::reduce).collect(),

            start_time: status.start_time.get(),
            active: status.active,
            ready: status.ready,
            succeeded: status.succeeded,
            failed: status.failed,
            uncounted: uncounted.succeeded.len() + uncounted.failed.len(),
            conditions: status.conditions.iter().map(Condition::reduce).filter(|it| it.is_true).collect(),
        })
    }
}

impl FailureRule<'_> {
    fn reduce(&self) -> model::FailureRule {
        let is_disruption = |it: &ConditionPattern<'_>| &*it.r#type == "DisruptionTarget" && &*it.status != "False";
        let exit_codes = |it: &ExitCodePattern<'_>| model::ExitCodes {
            listed: it.values.as_slice().into(),
            matches_listed: &*it.operator != "NotIn",
        };
        model::FailureRule {
            action: match &*self.action {
                "Ignore" => model::FailureAction::Ignore,
                "FailJob" | "FailIndex" => model::FailureAction::Fail,
                _ => model::FailureAction::Count,
            },
            on_disruption: self.on_pod_conditions.iter().any(is_disruption),
            on_exit_codes: self.on_exit_codes.as_ref().map(exit_codes),
            container: self.on_exit_codes.as_ref().map(|it| text(&it.container_name)).unwrap_or_default(),
        }
    }
}

impl SuccessRule<'_> {
    /// The indexes are written as `1,3-5,7`.
    fn reduce(&self) -> Result<model::SuccessRule, DecodeError> {
        let range = |text: &str| {
            let (first, last) = text.split_once('-').unwrap_or((text, text));
            Some((first.parse().ok()?, last.parse().ok()?))
        };
        let ranges: Option<_> = self.succeeded_indexes.split(',').filter(|text| !text.is_empty()).map(range).collect();
        let ranges = ranges.ok_or_else(|| DecodeError::new("succeededIndexes that are not numbers or ranges"))?;
        Ok(model::SuccessRule { ranges, count: self.succeeded_count })
    }
}
