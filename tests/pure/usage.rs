//! What the command says about arguments that it can't use.

use std::process::Command;

fn usage_error(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_podherd")).args(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{arguments:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn a_misplaced_database_url_is_not_quoted() {
    for url in ["postgres://podherd:hunter2@localhost/db", "postgresql://localhost/db?password=hunter2"] {
        for arguments in [&[url][..], &["serve", url], &["serve", "--listen", url]] {
            let error = usage_error(arguments);
            assert!(error.contains("<a database URL>") && !error.contains("hunter2"), "{error}");
        }
    }
}

#[test]
fn any_other_unexpected_argument_is_quoted() {
    assert!(usage_error(&["serve", "batch"]).contains("'batch'"));
}
