//! The note that podherd leaves on a pod or a Job before it ends it, so that any replica gives the same reason.

use crate::model::{Meta, Text, shorten};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Mark {
    /// `KillTask` or `KillJob`, with the caller's reason.
    Kill {
        note: Text,
    },
    Drain,
    /// A start that podherd gave up on, with its cause.
    StuckStart {
        reason: Text,
        note: Text,
    },
}

impl Mark {
    const BY: &str = "podherd.dev/ended-by";
    const NOTE: &str = "podherd.dev/ended-note";

    /// The annotations that remove a mark, after a deletion that did not happen.
    pub const ERASE: [(&'static str, Option<&'static str>); 2] = [(Self::BY, None), (Self::NOTE, None)];

    pub fn on(object: &Meta) -> Option<Self> {
        let note = || shorten(object.annotations.get(Self::NOTE).unwrap_or_default(), 4096).into();
        match object.annotations.get(Self::BY)? {
            "kill" => Some(Self::Kill { note: note() }),
            "drain" => Some(Self::Drain),
            other => other
                .strip_prefix("stuck-start:")
                .map(|reason| Self::StuckStart { reason: shorten(reason, 128).into(), note: note() }),
        }
    }

    /// The annotations that set this mark.
    pub fn annotations(&self) -> [(&'static str, Option<Text>); 2] {
        let (by, note) = match self {
            Self::Kill { note } => ("kill".into(), Some(note)),
            Self::Drain => ("drain".into(), None),
            Self::StuckStart { reason, note } => (format!("stuck-start:{reason}").into(), Some(note)),
        };
        [(Self::BY, Some(by)), (Self::NOTE, note.filter(|note| !note.is_empty()).cloned())]
    }
}
