//! The ways in which one sidecar can safely be told to quit.

use std::fmt;

use super::{
    catalog::{Entry, PORT_PLACEHOLDER},
    endpoint::{Address, Endpoint, QUIT_PORTS, annotated_port},
    istio,
    reason::*,
};
use crate::{
    cluster::Manifest,
    error::{Error, Result},
    model::{Container, Pod},
};

/// Its `Display` shows nothing that was read from the manifest.
#[derive(Clone)]
pub enum Way {
    Post {
        address: Address,
        /// What to check if the endpoint turns out to be off.
        hints: Vec<String>,
    },
    Exec {
        command: Vec<String>,
        label: String,
    },
}

impl fmt::Display for Way {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Post { address, .. } => write!(f, "POST {} on {}", address.path_label, address.port_label),
            Self::Exec { label, .. } => f.write_str(label),
        }
    }
}

/// At least one way, in the order in which to try them.
pub fn find(pod: &Pod, manifest: &Manifest, container: &Container, entry: Option<&Entry>) -> Result<Vec<Way>> {
    let name = &container.name;
    let impossible = |why: String| Error::precondition(NO_WAY_TO_STOP, format!("{name} can't be stopped: {why}"));
    let annotated = annotated_port(pod, name).map_err(impossible)?;
    let endpoint = entry.and_then(|entry| entry.http.clone()).or(annotated.map(Endpoint::at));
    let too_old = entry.filter(|entry| entry.name == "istio").and_then(|_| istio::too_old(&container.image));
    if let Some(found) = too_old {
        let first = istio::FIRST_WITH_ENDPOINT;
        let message = format!("{name} is Istio {found}, which has no quit endpoint; upgrade to {first} or later");
        return Err(Error::precondition(SIDECAR_TOO_OLD, message));
    }

    let address = endpoint.as_ref().map(|endpoint| endpoint.locate(manifest, name, annotated));
    let hint = endpoint.and_then(|endpoint| endpoint.hint);
    let candidates = [
        address.clone().map(|address| post(pod, manifest, address?, hint)),
        entry.map(Entry::command).filter(|command| !command.is_empty()).map(|it| exec(pod, manifest, it, address)),
        entry.and_then(|entry| entry.signal).map(|it| signal(manifest, &it.name())),
    ];
    let (mut ways, mut obstacles) = (Vec::new(), Vec::new());
    for candidate in candidates.into_iter().flatten() {
        match candidate {
            Ok(way) => ways.push(way),
            Err(obstacle) => obstacles.push(obstacle),
        }
    }
    obstacles.dedup();
    if ways.is_empty() { Err(impossible(obstacles.join("; "))) } else { Ok(ways) }
}

/// Whether anything says how to stop the container.
pub fn is_known(pod: &Pod, container: &Container, entry: Option<&Entry>) -> bool {
    entry.is_some() || annotated_port(pod, &container.name) != Ok(None)
}

pub fn unknown(container: &Container) -> Error {
    let name = &container.name;
    let message = format!(
        "{name} has not ended and is not a sidecar that podherd knows; if it is one, add it to sidecars.catalog in \
         the config file, or annotate the pod with {QUIT_PORTS}: {name}=PORT if it exits on POST /quitquitquit"
    );
    Error::precondition(SIDECAR_UNKNOWN, message)
}

const HOST_NETWORK: &str =
    "the pod has hostNetwork, so its ports are the node's; give the sidecar a `signal` in sidecars.catalog";

fn post(pod: &Pod, manifest: &Manifest, address: Address, hint: Option<String>) -> Result<Way, String> {
    if pod.host_network {
        return Err(HOST_NETWORK.into());
    }
    let sandboxed = manifest.spec.runtime_class_name.as_ref().map(|_| {
        "the pod has a runtimeClassName, and under gVisor or Kata only an `exec` or `signal` can reach it".into()
    });
    Ok(Way::Post { address, hints: hint.into_iter().chain(sandboxed).collect() })
}

fn exec(
    pod: &Pod,
    manifest: &Manifest,
    template: &[String],
    address: Option<Result<Address, String>>,
) -> Result<Way, String> {
    let mentions = |text: &str| template.iter().any(|word| word.contains(text));
    if pod.host_network && [PORT_PLACEHOLDER, "localhost", "127.0.0.1", "::1"].into_iter().any(mentions) {
        return Err(HOST_NETWORK.into());
    }
    if manifest.spec.host_pid {
        return Err("the pod has hostPID, so a command could hit the node's processes".into());
    }
    let address = address.filter(|_| mentions(PORT_PLACEHOLDER)).transpose()?;
    let port = address.map(|address| address.port.to_string()).unwrap_or_default();
    let command = template.iter().map(|word| word.replace(PORT_PLACEHOLDER, &port)).collect();
    Ok(Way::Exec { command, label: format!("exec `{}`", template.join(" ")) })
}

fn signal(manifest: &Manifest, name: &str) -> Result<Way, String> {
    if manifest.spec.host_pid || manifest.spec.share_process_namespace {
        return Err("the pod has hostPID or shareProcessNamespace, so PID 1 is not the sidecar".into());
    }
    // Many images have a shell and no kill program.
    let command = vec!["sh".into(), "-c".into(), format!("kill -s {name} 1")];
    Ok(Way::Exec { command, label: format!("SIG{name} to PID 1 through `sh`") })
}
