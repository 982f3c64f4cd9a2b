//! Whether a pod's sidecars could be stopped once its work is done.

use super::{Failure, Input, Target, require_staying_down, sidecars_to_stop};

impl Input<'_> {
    /// The sidecars that a plan would stop, or why it would fail, with the work taken as done.
    pub fn outlook(&self) -> Result<Vec<Target>, Failure> {
        let to_stop = sidecars_to_stop(self.pod, &self.roles, self.catalog);
        to_stop.iter().try_for_each(|sidecar| require_staying_down(sidecar))?;
        self.require_all_known()?;
        self.require_configured(&to_stop)?;
        to_stop.into_iter().map(|sidecar| self.target(sidecar)).collect()
    }
}
