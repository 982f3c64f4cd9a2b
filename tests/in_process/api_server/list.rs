//! Lists. All pages of one show the same moment.

use serde_json::{Value, json};

use super::{request::Request, selector::Selection, state::State};

pub fn list(state: &mut State, request: &Request) -> Value {
    let (version, mut items) = match request.parameter("continue").parse::<usize>() {
        Ok(index) => state.continuations[index].clone(),
        Err(_) => {
            let selection = Selection::of(request);
            let items = state.all(request.key.kind).filter(|object| selection.matches(object));
            (state.version(), items.cloned().collect())
        }
    };
    let mut metadata = json!({"resourceVersion": version.to_string()});
    // The watch cache, which serves version 0, ignores the limit.
    if let Ok(limit) = request.parameter("limit").parse()
        && items.len() > limit
        && request.parameter("resourceVersion") != "0"
    {
        metadata["continue"] = state.continuations.len().to_string().into();
        state.continuations.push((version, items.split_off(limit)));
    }
    json!({"kind": format!("{}List", request.key.kind.name()), "metadata": metadata, "items": items})
}
