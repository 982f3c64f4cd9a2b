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

#[test]
fn a_completion_script_has_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let output = Command::new(env!("CARGO_BIN_EXE_podherd")).args(["completion", shell]).output().unwrap();
        let script = String::from_utf8(output.stdout).unwrap();
        assert!(output.status.success() && script.contains("shutdown-sidecar") && script.contains("all-namespaces"));
    }
    assert!(usage_error(&["completion", "csh"]).contains("possible values"));
}

#[test]
fn as_a_kubectl_plugin_it_says_so_and_uses_the_current_context() {
    let directory = tempfile::tempdir().unwrap();
    let link = directory.path().join("kubectl-podherd");
    std::os::unix::fs::symlink(env!("CARGO_BIN_EXE_podherd"), &link).unwrap();
    let kubeconfig = directory.path().join("kubeconfig");
    std::fs::write(&kubeconfig, "{current-context: gone}").unwrap();
    let run =
        |arguments: &[&str]| Command::new(&link).args(arguments).env_clear().env("KUBECONFIG", &kubeconfig).output();

    let help = String::from_utf8(run(&["get", "--help"]).unwrap().stdout).unwrap();
    assert!(help.contains("Usage: kubectl podherd get") && help.contains("  kubectl podherd get --stuck"), "{help}");
    let error = String::from_utf8(run(&["get"]).unwrap().stderr).unwrap();
    assert!(error.contains("the kubeconfig has no context \"gone\""), "{error}");
}
