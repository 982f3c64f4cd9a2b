//! One copy of what many objects have in common, such as the containers of a Deployment's pods.

use std::{fmt, hash::Hash, sync::Arc};

use foldhash::HashSet;
use parking_lot::Mutex;

/// A pool smaller than this is not worth a sweep.
const FEW: usize = 64;

pub struct Pool<T: ?Sized>(Mutex<Values<T>>);

struct Values<T: ?Sized> {
    known: HashSet<Arc<T>>,
    /// How many were in use at the last sweep.
    in_use: usize,
}

impl<T: ?Sized + Eq + Hash> Pool<T> {
    /// The copy that all holders of an equal value share.
    pub fn share(&self, value: Arc<T>) -> Arc<T> {
        let values = &mut *self.0.lock();
        if let Some(known) = values.known.get(&value) {
            return known.clone();
        }
        if values.known.len() >= FEW.max(2 * values.in_use) {
            values.known.retain(|known| Arc::strong_count(known) > 1);
            values.in_use = values.known.len();
        }
        values.known.insert(value.clone());
        value
    }
}

impl<T: ?Sized> Default for Pool<T> {
    fn default() -> Self {
        Self(Mutex::new(Values { known: HashSet::default(), in_use: 0 }))
    }
}

impl<T: ?Sized> fmt::Debug for Pool<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_shared_while_it_is_held_and_forgotten_after() {
        let pool = Pool::default();
        let held = pool.share(Arc::new(0));
        for passing in 1..10_000 {
            pool.share(Arc::new(passing));
        }
        assert!(Arc::ptr_eq(&held, &pool.share(Arc::new(0))));
        assert!(pool.0.lock().known.len() <= FEW);
    }
}
