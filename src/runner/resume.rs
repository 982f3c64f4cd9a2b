//! Where each watch on pods or on Jobs takes up after a restart, also if the watched namespaces have changed.

use crate::{
    engine::{Positions, position_of},
    model::{Object, Update, Version},
};

pub(super) struct Resume {
    /// Emptied at the first list, after which every update is new.
    stored: Positions,
}

impl Resume {
    pub fn new(stored: Positions) -> Self {
        Self { stored }
    }

    /// The version to replay from. `None` for a cold start, and an empty one where the store has none for this watch.
    pub fn version(&self, namespace: Option<&str>) -> Option<Version> {
        if self.stored.is_empty() {
            return None;
        }
        let version = match namespace {
            Some(namespace) => position_of(&self.stored, namespace),
            // A watch on all goes back as far as any namespace needs.
            None => {
                let needed = self.stored.keys().filter_map(|scope| position_of(&self.stored, scope));
                needed.reduce(|oldest, other| if oldest.is_after(other) { other } else { oldest })
            }
        };
        Some(version.cloned().unwrap_or_default())
    }

    /// Drops the replayed updates that the stored tasks of their namespace reflect already.
    pub fn drop_stored<K: Object>(&mut self, updates: &mut Vec<Update<K>>) {
        if self.stored.is_empty() {
            return;
        }
        updates.retain(|update| match update {
            Update::Applied(object) | Update::Deleted(object) => {
                let meta = object.meta();
                !position_of(&self.stored, &meta.namespace).is_some_and(|it| it.is_at_least(&meta.version))
            }
            _ => true,
        });
        if updates.iter().any(|update| matches!(update, Update::Listed(_))) {
            self.stored.clear();
        }
    }
}
