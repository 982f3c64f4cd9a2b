//! The kubelet tier has one node, and its tests run in parallel. Each takes one of these first.

use tokio::sync::{RwLock, RwLockReadGuard, RwLockWriteGuard};

static NODE: RwLock<()> = RwLock::const_new(());

/// For a test that only runs pods. Take it once: a second would wait behind a drain that waits for the first.
pub async fn share_node() -> RwLockReadGuard<'static, ()> {
    NODE.read().await
}

/// For a test that cordons or drains the node.
pub async fn own_node() -> RwLockWriteGuard<'static, ()> {
    NODE.write().await
}
