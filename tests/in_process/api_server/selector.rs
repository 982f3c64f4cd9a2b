//! Which objects a list or a watch asks for.

use podherd::model::{Pairs, Selector};
use serde_json::Value;

use super::request::Request;

pub struct Selection {
    namespace: String,
    fields: String,
    labels: Selector,
}

impl Selection {
    pub fn of(request: &Request) -> Self {
        Self {
            namespace: request.key.namespace.clone(),
            fields: request.parameter("fieldSelector").into(),
            labels: request.parameter("labelSelector").parse().unwrap(),
        }
    }

    pub fn matches(&self, object: &Value) -> bool {
        let is_in_namespace = self.namespace.is_empty() || object["metadata"]["namespace"] == self.namespace;
        let mut terms = self.fields.split(',').filter(|term| !term.is_empty());
        is_in_namespace && terms.all(|term| field_matches(object, term)) && self.labels.matches(&labels(object))
    }
}

/// Tests one term, such as `involvedObject.kind=Pod` or `status.phase!=Running`.
fn field_matches(object: &Value, term: &str) -> bool {
    let field = |path: &str| path.split('.').fold(object, |value, name| &value[name]).as_str().unwrap_or_default();
    if let Some((path, unwanted)) = term.split_once("!=") {
        return field(path) != unwanted;
    }
    let (path, wanted) = term.split_once('=').expect("a field selector's term has an operator");
    field(path) == wanted.trim_start_matches('=')
}

fn labels(object: &Value) -> Pairs {
    let labels = object["metadata"]["labels"].as_object().into_iter().flatten();
    labels.filter_map(|(key, value)| Some((key.as_str(), value.as_str()?))).collect()
}
