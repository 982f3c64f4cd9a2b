//! What the command says about arguments that it can't use.

use std::process::Command;

fn usage_error(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_podherd")).args(arguments).output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{arguments:?}");
    String::from_utf8(output.stderr).unwrap()
}

#[test]
fn the_password_of_a_misplaced_database_url_is_not_quoted() {
    for url in [
        "postgres://podherd:hunter2@localhost/db",
        "postgresql://localhost/db?password=hunter2",
        "postgresql+psycopg2://podherd:p@ss/hunter2@localhost/db",
        "POSTGRES://podherd:hunter2@localhost/db",
    ] {
        for arguments in [&[url][..], &["serve", url], &["serve", "--listen", url], &["serve", "--config", url]] {
            let output = Command::new(env!("CARGO_BIN_EXE_podherd")).args(arguments).output().unwrap();
            let error = String::from_utf8(output.stderr).unwrap();
            assert!(!output.status.success() && error.contains("***") && !error.contains("hunter2"), "{error}");
        }
    }
}

#[test]
fn any_other_unexpected_argument_is_quoted() {
    assert!(usage_error(&["serve", "batch"]).contains("'batch'"));
}
