//! The server's messages name a request's fields. On the command line, they should name flags.

use tonic::Status;

/// The fields whose flag has another name, or whose name is a plain word that only counts before `=` or `:`.
const RENAMED: [(&str, &str); 7] = [
    ("label_selector", "--selector"),
    ("roll_id", "--roll"),
    ("grace_period", "--force-grace-period"),
    ("interval=", "--force-interval="),
    ("timeout=", "--timeout="),
    ("timeout:", "--timeout:"),
    ("policies:", "--policy:"),
];

/// The fields whose flag has their name, with dashes.
const SAME_NAME: [&str; 14] = [
    "by_label",
    "evict_unmanaged",
    "honor_safe_to_evict",
    "keep_local_data",
    "lift_other_cordons",
    "max_unavailable",
    "min_nodes",
    "min_pod_age",
    "min_ready_sibling_age",
    "min_unready_sibling_age",
    "override_budgets",
    "override_markers",
    "wait_for_tasks",
    "wait_for_volumes",
];

pub fn name_flags(message: &str) -> String {
    message.split_inclusive([' ', '(']).map(name_flag).collect()
}

pub fn name_flags_in_error(status: Status) -> Status {
    Status::new(status.code(), name_flags(status.message()))
}

/// `word` can end in punctuation or a value.
fn name_flag(word: &str) -> String {
    let rest_after = |field: &str| {
        let is_whole =
            |rest: &&str| field.ends_with(['=', ':']) || !rest.starts_with(|c: char| c.is_alphanumeric() || c == '_');
        word.strip_prefix(field).filter(is_whole)
    };
    let renamed = RENAMED.iter().find_map(|(field, flag)| Some(format!("{flag}{}", rest_after(field)?)));
    let same = || {
        SAME_NAME.iter().find_map(|field| rest_after(field).map(|rest| format!("--{}{rest}", field.replace('_', "-"))))
    };
    renamed.or_else(same).unwrap_or_else(|| word.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_become_flags_and_other_words_stay() {
        assert_eq!(
            name_flags("with timeout=5m, override_budgets(grace_period=6h, interval=5m); keep_local_data=false would"),
            "with --timeout=5m, --override-budgets(--force-grace-period=6h, --force-interval=5m); --keep-local-data=false would"
        );
        let untouched = "a timeout of drain.max_unavailable, min_nodes_extra and features.drain_past_budgets";
        assert_eq!(name_flags(untouched), untouched);
    }
}
