//! `meta/v1`. Tags are those of Kubernetes' `generated.proto`.

use super::field::{Map, Str, Time, messages};
use crate::{
    cluster::Refusal,
    model::{Meta, Owner, Pairs, Requirement, Selector, Test, Text, Version, shorten},
};

messages! {
    ObjectMeta {
        1 => name: Str<'a>,
        2 => generate_name: Str<'a>,
        3 => namespace: Str<'a>,
        5 => uid: Str<'a>,
        6 => resource_version: Str<'a>,
        7 => generation: i64,
        8 => creation_timestamp: Time,
        9 => deletion_timestamp: Time,
        10 => deletion_grace_period_seconds: i64,
        11 => labels: Map<'a>,
        12 => annotations: Map<'a>,
        13 => owner_references: Vec<OwnerReference<'a>>,
        14 => finalizers: Vec<Str<'a>>,
    }
    OwnerReference {
        1 => kind: Str<'a>,
        3 => name: Str<'a>,
        4 => uid: Str<'a>,
        6 => controller: bool,
    }
    /// Any object, read no further than its identity.
    Header {
        1 => metadata: Identity<'a>,
    }
    Identity {
        5 => uid: Str<'a>,
        6 => resource_version: Str<'a>,
    }
    /// Any object, read no further than its names, labels and annotations.
    Labelled {
        1 => metadata: NamesAndLabels<'a>,
    }
    NamesAndLabels {
        1 => name: Str<'a>,
        3 => namespace: Str<'a>,
        5 => uid: Str<'a>,
        11 => labels: Map<'a>,
        12 => annotations: Map<'a>,
    }
    ListMeta {
        2 => resource_version: Str<'a>,
        3 => r#continue: Str<'a>,
    }
    LabelSelector {
        1 => match_labels: Map<'a>,
        2 => match_expressions: Vec<LabelSelectorRequirement<'a>>,
    }
    LabelSelectorRequirement {
        1 => key: Str<'a>,
        2 => operator: Str<'a>,
        3 => values: Vec<Str<'a>>,
    }
    Status {
        3 => message: Str<'a>,
        4 => reason: Str<'a>,
        5 => details: StatusDetails<'a>,
        6 => code: i32,
    }
    StatusDetails {
        4 => causes: Vec<StatusCause<'a>>,
        5 => retry_after_seconds: i32,
    }
    StatusCause {
        1 => reason: Str<'a>,
        2 => message: Str<'a>,
    }
}

pub fn text(text: &Str<'_>) -> Text {
    Text::new(&**text)
}

/// Free text, cut at the size to which the kubelet cuts termination messages.
pub fn message(text: &str) -> Text {
    Text::new(shorten(text.trim(), 4096))
}

impl ObjectMeta<'_> {
    /// An object that has a `generateName` can also have been given a name.
    pub fn has_generated_name(&self) -> bool {
        let prefix = self.name.get(..self.name.len().saturating_sub(5)).unwrap_or_default();
        let was_cut = self.name.len() == 63 && self.generate_name.starts_with(prefix);
        !prefix.is_empty() && (prefix == &*self.generate_name || was_cut)
    }

    pub fn controller(&self) -> Option<Owner> {
        let owner = self.owner_references.iter().find(|owner| owner.controller)?;
        Some(Owner { kind: text(&owner.kind), name: text(&owner.name), uid: text(&owner.uid) })
    }

    pub fn reduce(&self, keep_annotation: impl Fn(&str) -> bool) -> Meta {
        Meta {
            uid: (*self.uid).into(),
            namespace: text(&self.namespace),
            name: text(&self.name),
            version: Version(text(&self.resource_version)),
            generation: self.generation,
            created: self.creation_timestamp.get(),
            labels: self.labels.iter().collect(),
            annotations: self.annotations.iter().filter(|(key, _)| keep_annotation(key)).collect(),
        }
    }
}

impl NamesAndLabels<'_> {
    pub fn reduce(&self, keep_annotation: impl Fn(&str) -> bool) -> Meta {
        Meta {
            uid: (*self.uid).into(),
            namespace: text(&self.namespace),
            name: text(&self.name),
            labels: self.labels.iter().collect(),
            annotations: self.annotations.iter().filter(|(key, _)| keep_annotation(key)).collect(),
            ..Meta::default()
        }
    }
}

pub fn equality_selector(labels: &Map<'_>) -> Selector {
    let requirement = |(key, value): (&str, &str)| Requirement { key: key.into(), test: Test::In(vec![value.into()]) };
    Selector(Pairs::from_iter(labels.iter()).iter().map(requirement).collect())
}

impl LabelSelector<'_> {
    /// `None` if it has an unknown operator, with which Kubernetes matches nothing.
    pub fn reduce(&self) -> Option<Selector> {
        let mut selector = equality_selector(&self.match_labels);
        for expression in &self.match_expressions {
            let values = expression.values.iter().map(text).collect();
            let test = match &*expression.operator {
                "In" => Test::In(values),
                "NotIn" => Test::NotIn(values),
                "Exists" => Test::Exists,
                "DoesNotExist" => Test::Absent,
                _ => return None,
            };
            selector.0.push(Requirement { key: text(&expression.key), test });
        }
        Some(selector)
    }
}

impl From<Status<'_>> for Refusal {
    fn from(status: Status<'_>) -> Self {
        let StatusDetails { causes, retry_after_seconds, .. } = status.details;
        Self {
            code: status.code.try_into().unwrap_or_default(),
            reason: text(&status.reason),
            message: message(&status.message),
            causes: causes.iter().map(|cause| (text(&cause.reason), message(&cause.message))).collect(),
            retry_after: u64::try_from(retry_after_seconds)
                .ok()
                .filter(|seconds| *seconds > 0)
                .map(std::time::Duration::from_secs),
        }
    }
}
