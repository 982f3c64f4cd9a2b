//! The bytes of a snapshot's message: as they are sent, or compressed once the task or the Job is only retained.

use std::borrow::Cow;

use crate::model::{Compressed, Pairs};

/// The snapshot's UID, name and key. It has them anyway, and the message repeats them.
pub(super) type Names<'a> = [&'a str; 3];

#[derive(Clone, Debug)]
pub(super) enum Body {
    /// The labels are as large as all the rest, so they stay apart, and the pod and other versions share them.
    Plain { without_labels: Box<[u8]>, labels: Pairs },
    /// The labels are the message's end.
    Compressed { message: Compressed, labels_len: usize },
}

impl Body {
    /// The whole message, in two pieces.
    pub fn pieces(&self, names: Names<'_>) -> [Cow<'_, [u8]>; 2] {
        match self {
            Self::Plain { without_labels, labels } => [Cow::Borrowed(without_labels), labels.encoded().into()],
            Self::Compressed { message, .. } => [message.decompress(&names).into(), Cow::default()],
        }
    }

    pub fn without_labels(&self, names: Names<'_>) -> Cow<'_, [u8]> {
        match self {
            Self::Plain { without_labels, .. } => Cow::Borrowed(without_labels),
            Self::Compressed { message, labels_len } => {
                let mut bytes = message.decompress(&names);
                bytes.truncate(self.len() - labels_len);
                bytes.into()
            }
        }
    }

    pub fn labels(&self, names: Names<'_>) -> Cow<'_, Pairs> {
        match self {
            Self::Plain { labels, .. } => Cow::Borrowed(labels),
            Self::Compressed { message, labels_len } => {
                let bytes = message.decompress(&names);
                Cow::Owned(Pairs::from_encoded(bytes.get(self.len() - labels_len..).unwrap_or_default()))
            }
        }
    }

    /// The length of the whole message.
    pub fn len(&self) -> usize {
        match self {
            Self::Plain { without_labels, labels } => without_labels.len() + labels.encoded().len(),
            Self::Compressed { message, .. } => message.original_len(),
        }
    }

    pub fn labels_len(&self) -> usize {
        match self {
            Self::Plain { labels, .. } => labels.encoded().len(),
            Self::Compressed { labels_len, .. } => *labels_len,
        }
    }
}
