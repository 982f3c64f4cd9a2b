//! Kubernetes' rules for names. A name that passes a check is also safe in a URL path.

/// A namespace's name, checked.
#[derive(Clone, Debug, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Namespace(pub String);

impl TryFrom<String> for Namespace {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        check_dns_label(&name).map(|()| Self(name))
    }
}

/// A namespace or container name.
pub fn check_dns_label(name: &str) -> Result<(), String> {
    let valid = name.len() <= 63 && is_dns_part(name);
    check(valid, name, "at most 63 lowercase letters, digits and '-'")
}

/// A pod or node name.
pub fn check_dns_subdomain(name: &str) -> Result<(), String> {
    let valid = name.len() <= 253 && name.split('.').all(is_dns_part);
    check(valid, name, "at most 253 lowercase letters, digits, '-' and '.'")
}

pub fn check_label_key(key: &str) -> Result<(), String> {
    let name = match key.split_once('/') {
        Some((prefix, name)) => check_dns_subdomain(prefix).map(|()| name)?,
        None => key,
    };
    let valid = !name.is_empty() && check_label_value(name).is_ok();
    check(valid, key, "an optional prefix and '/', then at most 63 letters, digits, '-', '_' and '.'")
}

pub fn check_label_value(value: &str) -> Result<(), String> {
    let allowed = |c: char| c.is_ascii_alphanumeric() || "-_.".contains(c);
    let valid = value.is_empty() || value.len() <= 63 && value.chars().all(allowed) && has_alphanumeric_ends(value);
    check(valid, value, "at most 63 letters, digits, '-', '_' and '.'")
}

/// How many characters the API server adds to a `generateName`.
pub const GENERATED_CHARACTERS: usize = 5;

/// Whether this part of a name could be what the API server adds to a `generateName`.
pub fn looks_generated(part: &str) -> bool {
    part.len() == GENERATED_CHARACTERS && part.chars().all(|c| "bcdfghjklmnpqrstvwxz2456789".contains(c))
}

/// Reads a Job's name as a CronJob forms it: its own, and the minute, counted from 1970, for which the run was scheduled.
pub fn split_cron_run(job_name: &str) -> Option<(&str, i64)> {
    let (cron_job, minute) = job_name.rsplit_once('-').filter(|(_, minute)| minute.len() == 8)?;
    Some((cron_job, minute.parse().ok()?))
}

fn is_dns_part(part: &str) -> bool {
    part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-')) && has_alphanumeric_ends(part)
}

fn has_alphanumeric_ends(text: &str) -> bool {
    let alphanumeric = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(alphanumeric) && text.ends_with(alphanumeric)
}

fn check(valid: bool, text: &str, rule: &str) -> Result<(), String> {
    match (valid, text) {
        (true, _) => Ok(()),
        (false, "") => Err("a name is required".into()),
        (false, _) => Err(format!(
            "{:?} is not valid: it must be {rule}, and begin and end with a letter or digit",
            super::shorten(text, 80)
        )),
    }
}
