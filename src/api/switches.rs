//! A drain's on-off options, each defined once: for the node's record, both requests and the command line.

use serde::{Deserialize, Serialize};

use super::{DrainNodeRequest, DrainNodesRequest};

macro_rules! drain_switches {
    ($(#[doc = $help:literal] $(#[serde($($stored:tt)*)])? $name:ident since format $format:literal,)*) => {
        /// The switches as a drain stores them.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
        #[serde(default)]
        pub struct Switches {
            $(#[doc = $help] $(#[serde($($stored)*)])? pub $name: bool,)*
        }

        // The switches that one call sets. A flag takes `=false` too, which turns it off on a drain under way.
        #[derive(Clone, Copy, Debug, Default, clap::Args)]
        pub struct SwitchChanges {
            $(
                #[doc = $help]
                #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true)]
                #[arg(default_missing_value = "true", hide_possible_values = true)]
                $name: Option<bool>,
            )*
        }

        impl Switches {
            pub fn updated(self, changes: SwitchChanges) -> Self {
                Self { $($name: changes.$name.unwrap_or(self.$name),)* }
            }

            /// The name of each switch that is on, with the first format of a drain's record that has it.
            pub fn that_are_on(self) -> impl Iterator<Item = (&'static str, u64)> {
                [$(self.$name.then_some((stringify!($name), $format)),)*].into_iter().flatten()
            }

            /// The changes that would turn these on in a new drain.
            pub fn as_changes(self) -> SwitchChanges {
                SwitchChanges { $($name: self.$name.then_some(true),)* }
            }
        }

        impl SwitchChanges {
            pub fn of(request: &DrainNodeRequest) -> Self {
                Self { $($name: request.$name,)* }
            }

            /// A request that sets these and nothing else.
            pub fn into_request(self) -> DrainNodeRequest {
                DrainNodeRequest { $($name: self.$name,)* ..DrainNodeRequest::default() }
            }
        }

        shared_fields!(cluster, dry_run, wait_for_tasks, timeout, override_budgets, policies $(, $name)*);
    };
}

/// Converts between the requests for a drain and for a roll, which have these fields in common.
macro_rules! shared_fields {
    ($($field:ident),*) => {
        impl DrainNodesRequest {
            /// A request for no nodes yet, with all that it has in common with `drain`.
            pub fn with_drain_options(drain: DrainNodeRequest) -> Self {
                Self { $($field: drain.$field,)* ..Self::default() }
            }

            /// The reverse of `with_drain_options`.
            pub fn into_drain_options(self) -> DrainNodeRequest {
                DrainNodeRequest { $($field: self.$field,)* node: String::new(), drain_id: String::new() }
            }
        }
    };
}

// The comment is the flag's help. A replica leaves a drain alone whose format is newer than any that it knows.
drain_switches! {
    /// Also evict pods that are not tasks and have no controller
    evict_unmanaged since format 1,
    /// Treat pods marked do-not-disrupt, wait-completed or not safe to evict like any other
    override_markers since format 1,
    /// Honour the cluster autoscaler's safe-to-evict annotation
    honor_safe_to_evict since format 1,
    /// Also wait for the pods' volumes to detach
    wait_for_volumes since format 1,
    /// Evict no pod that has an emptyDir volume
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    keep_local_data since format 2,
}
