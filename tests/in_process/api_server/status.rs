//! Refusals, in Kubernetes' own words: podherd tells some apart by their text.

use serde_json::{Value, json};

use super::state::Key;

/// A `Status` object.
pub struct Status(pub Value);

pub type Answer = Result<Value, Status>;

impl Status {
    pub fn new(code: u16, reason: &str, message: &str) -> Self {
        Self(json!({
            "apiVersion": "v1", "kind": "Status", "status": "Failure", "code": code, "reason": reason, "message": message,
        }))
    }

    pub fn code(&self) -> u16 {
        self.0["code"].as_u64().unwrap().try_into().unwrap()
    }

    pub fn not_found(key: &Key) -> Self {
        Self::new(404, "NotFound", &format!("{} {:?} not found", key.kind.plural(), key.name))
    }

    pub fn already_exists(key: &Key) -> Self {
        Self::new(409, "AlreadyExists", &format!("{} {:?} already exists", key.kind.plural(), key.name))
    }

    pub fn conflict(key: &Key, cause: &str) -> Self {
        let message = format!("Operation cannot be fulfilled on {} {:?}: {cause}", key.kind.plural(), key.name);
        Self::new(409, "Conflict", &message)
    }

    pub fn expired(asked: u64, oldest: u64) -> Self {
        Self::new(410, "Expired", &format!("too old resource version: {asked} ({oldest})"))
    }

    pub fn throttled(seconds: u32) -> Self {
        let mut status = Self::new(429, "TooManyRequests", "Too many requests, please try again later.");
        status.0["details"] = json!({"retryAfterSeconds": seconds});
        status
    }

    pub fn budget(name: &str) -> Self {
        let message = "Cannot evict pod as it would violate the pod's disruption budget.";
        let mut status = Self::new(429, "TooManyRequests", message);
        let cause = format!("The disruption budget {name} needs 1 healthy pods and has 1 currently");
        status.0["details"] = json!({"causes": [{"reason": "DisruptionBudget", "message": cause}]});
        status
    }
}
