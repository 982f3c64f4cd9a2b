//! The one word that says why a task ended, or what it waits for. docs/verdicts.md explains each.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::model::Text;

/// Declares the enum, with each variant's name as its text.
macro_rules! reasons {
    (verdicts: $($verdict:ident,)* ; others: $($other:ident,)*) => {
        reasons!($($verdict,)* $($other,)*);

        impl Reason {
            /// Those that podherd itself can give a task with its verdict.
            pub const OF_VERDICTS: &[&str] = &[$(stringify!($verdict),)*];
        }
    };
    ($($name:ident,)*) => {
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(from = "Text", into = "Text")]
        pub enum Reason {
            $($name,)*
            /// A word of Kubernetes' or of a fault rule's, such as `OutOfcpu` or `FailedMount`.
            Other(Text),
        }

        impl Reason {
            pub fn as_str(&self) -> &str {
                match self {
                    $(Self::$name => stringify!($name),)*
                    Self::Other(text) => text,
                }
            }
        }

        impl From<&str> for Reason {
            fn from(text: &str) -> Self {
                match text {
                    $(stringify!($name) => Self::$name,)*
                    _ => Self::Other(text.into()),
                }
            }
        }
    };
}

reasons! {
    verdicts:
    Completed,

    // The task failed.
    Error,
    Signaled,
    OOMKilled,
    InitContainerFailed,
    HelperFailed,
    StartError,
    ProbeFailed,
    PostStartHookFailed,
    DeadlineExceeded,
    BackoffLimitExceeded,
    StorageLimitExceeded,
    Rejected,
    Unknown,
    ImagePullBackOff,
    NoProgress,

    // It was ended from outside.
    Evicted,
    NodeDrained,
    Preempted,
    TaintEvicted,
    NodePressure,
    NodeShutdown,
    NodeLost,
    SandboxLost,
    StoppedByKubelet,
    Cancelled,
    Deleted,
    Released,
    Replaced,
    PodNotFound,

    ; others:
    // It has not ended.
    SchedulingGated,
    NodeUnreachable,
    WaitingForContainers,
    WaitingForHelper,

    // Only Jobs have these.
    JobNotFound,
    WaitingForSidecars,
    WaitingForPods,
    FailedCreate,
    Suspended,
    Retrying,
}

impl From<Text> for Reason {
    fn from(text: Text) -> Self {
        text.as_str().into()
    }
}

impl From<Reason> for Text {
    fn from(reason: Reason) -> Self {
        reason.as_str().into()
    }
}

impl fmt::Display for Reason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.as_str())
    }
}
