//! Field names as client libraries respell them, such as the Python client's `to_dict()`.

use serde_json::{Map, Value};

/// Fields whose keys are the user's own, or that are not read.
const OPAQUE: [&str; 8] =
    ["labels", "annotations", "selector", "limits", "requests", "nodeSelector", "managedFields", "data"];

/// Rewrites `snake_case` and `PascalCase` keys as Kubernetes spells them. Left alone, they would read as absent.
pub fn restore_field_names(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(restore_field_names),
        Value::Object(fields) => {
            let mut restored = Map::new();
            for (key, mut field) in std::mem::take(fields) {
                let key = kubernetes_spelling(&key);
                if !OPAQUE.contains(&key.as_str()) {
                    restore_field_names(&mut field);
                }
                // Of two spellings of one field, the one with a value counts.
                if !field.is_null() || !restored.contains_key(&key) {
                    restored.insert(key, field);
                }
            }
            *fields = restored;
        }
        _ => {}
    }
}

fn kubernetes_spelling(key: &str) -> String {
    let mut name = String::with_capacity(key.len());
    for word in key.split('_').filter(|word| !word.is_empty()) {
        let mut letters = word.chars();
        let first = letters.next().unwrap_or_default();
        name.push(if name.is_empty() { first.to_ascii_lowercase() } else { first.to_ascii_uppercase() });
        name.extend(letters);
    }
    match name.as_str() {
        "podIp" => "podIP".into(),
        "podIps" => "podIPs".into(),
        "providerId" => "providerID".into(),
        "uID" => "uid".into(),
        "iP" => "ip".into(),
        _ => name,
    }
}
