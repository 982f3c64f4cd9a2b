//! Holds the manual to the code. With `PODHERD_WRITE_MANUAL=true`, the generated tables are rewritten.

use std::{fs, path::PathBuf};

use podherd::{app::config::Config, input::parse_yaml};
use serde_json::Value;

/// Each section of the configuration, with `@` in place of its keys, and the pages that may describe those.
const SECTIONS: &[(&str, &[&str])] = &[
    ("@", &["configuration", "reference"]),
    ("clusters: [@]", &["configuration"]),
    ("features: @", &["configuration"]),
    ("tasks: @", &["configuration", "reference"]),
    ("watch: @", &["reference"]),
    ("leases: @", &["configuration", "reference"]),
    ("logs: @", &["configuration", "reference"]),
    ("drain: @", &["configuration", "reference"]),
    ("limits: @", &["reference"]),
    ("protect: @", &["reference"]),
    ("nodes: @", &["bad-nodes"]),
    ("store: @", &["store"]),
    ("tls: @", &["security"]),
    ("auth: @", &["security"]),
    ("profiles: [@]", &["profiles"]),
    ("fault_rules: [@]", &["faults"]),
    ("sidecars: @", &["sidecars", "reference"]),
    ("sidecars: {auto: @}", &["sidecars", "reference"]),
    ("sidecars: {catalog: [@]}", &["sidecars"]),
];

fn path_of(page: &str) -> PathBuf {
    PathBuf::from(env!("CARGO_MANIFEST_DIR")).join(format!("docs/{page}.md"))
}

fn read(page: &str) -> String {
    fs::read_to_string(path_of(page)).unwrap()
}

/// The keys of a section, which the error for an unknown one lists.
fn keys_of(section: &str) -> Vec<String> {
    let error = Config::parse(&section.replace('@', "{no_such_key: 1}")).unwrap_err().to_string();
    let (_, expected) = error.split_once("expected").unwrap_or_else(|| panic!("{section}: {error}"));
    let keys: Vec<_> = expected.split('`').skip(1).step_by(2).map(String::from).collect();
    assert!(!keys.is_empty(), "{section}: {error}");
    keys
}

#[test]
fn every_key_of_the_configuration_is_named() {
    for (section, pages) in SECTIONS {
        let text: String = pages.iter().map(|page| read(page)).collect();
        let words: Vec<_> = text.split(|letter: char| !letter.is_alphanumeric() && letter != '_').collect();
        for key in keys_of(section) {
            assert!(words.contains(&key.as_str()), "none of {pages:?} names the key `{key}` of `{section}`");
        }
    }
}

#[test]
fn the_defaults_that_are_shown_are_the_defaults() {
    let text = read("configuration") + &read("reference");
    let blocks: Vec<_> = text.split("<!-- defaults -->\n```yaml\n").skip(1).collect();
    assert_eq!(blocks.len(), 3);
    for block in blocks {
        let (yaml, _) = block.split_once("```").unwrap();
        let shown = format!("{:#?}", Config::parse(yaml).unwrap());
        let real = format!("{:#?}", Config::default());
        for (shown, real) in shown.lines().zip(real.lines()) {
            assert_eq!(shown, real, "in the block\n{yaml}");
        }
    }
}

/// Compares `rows` with what the page has between `<!-- generated: NAME -->` and `<!-- end -->`.
fn check_table(page: &str, name: &str, rows: &[[String; 3]]) {
    let mut lines: Vec<_> = rows.iter().map(|row| format!("| {} |\n", row.join(" | "))).collect();
    lines.insert(1, "|---|---|---|\n".into());
    let table = lines.concat();

    let text = read(page);
    let start = format!("<!-- generated: {name} -->\n");
    let (before, rest) = text.split_once(&start).unwrap();
    let (shown, after) = rest.split_once("<!-- end -->").unwrap();
    if std::env::var_os("PODHERD_WRITE_MANUAL").is_some() {
        fs::write(path_of(page), format!("{before}{start}{table}<!-- end -->{after}")).unwrap();
    } else {
        assert_eq!(shown, table, "docs/{page}.md is out of date; run this test with PODHERD_WRITE_MANUAL=true");
    }
}

fn yaml(text: &str) -> Value {
    parse_yaml(text).unwrap().remove(0)
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

fn code(value: &Value) -> String {
    format!("`{}`", text(value))
}

#[test]
fn the_table_of_alerts_is_the_charts() {
    let file = yaml(include_str!("../../deploy/chart/files/alerts.yaml"));
    let mut rows = vec![["alert", "severity", "means"].map(String::from)];
    for rule in items(&file["groups"]).flat_map(|group| items(&group["rules"])) {
        let summary = text(&rule["annotations"]["summary"])
            .replace("{{ $labels.workload_namespace }}/{{ $labels.workload }}", "NAMESPACE/NAME");
        rows.push([code(&rule["alert"]), text(&rule["labels"]["severity"]).into(), summary]);
    }
    check_table("operations", "alerts", &rows);
}

#[test]
fn the_table_of_sidecars_is_the_catalog() {
    let catalog = yaml(include_str!("../../src/sidecar/catalog.yaml"));
    let mut rows = vec![["entry", "containers and images", "ends by"].map(String::from)];
    for entry in items(&catalog) {
        let patterns: Vec<_> = items(&entry["containers"]).chain(items(&entry["images"])).map(code).collect();
        let method = match (entry.get("http"), entry.get("signal")) {
            (Some(http), _) => format!("`:{}{}`", http["port"], text(&http["path"])),
            (None, Some(signal)) => code(signal),
            (None, None) => "itself".into(),
        };
        rows.push([code(&entry["name"]), patterns.join(", "), method]);
    }
    check_table("reference", "sidecars", &rows);
}
