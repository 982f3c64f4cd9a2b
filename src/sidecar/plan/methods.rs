//! The methods by which one sidecar can safely be told to quit.

use std::fmt;

use super::{
    ShutdownFailure, ShutdownReason,
    endpoint::{Endpoint, QUIT_PORTS, QuitAddress, annotated_port},
    istio,
};
use crate::{
    model::{Container, Manifest, Pod},
    sidecar::config::{CatalogEntry, PORT_PLACEHOLDER},
};

/// One way to tell a sidecar to quit. Its `Display` shows nothing that was read from the manifest.
#[derive(Clone)]
pub enum Method {
    Post {
        address: QuitAddress,
        /// What to check if the endpoint turns out to be off.
        hints: Vec<String>,
    },
    Exec {
        command: Vec<String>,
        label: String,
    },
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Post { address, .. } => write!(f, "POST {} on {}", address.path_label, address.port_label),
            Self::Exec { label, .. } => f.write_str(label),
        }
    }
}

impl Method {
    /// The pod's subresource that the request goes through.
    pub fn subresource(&self) -> &'static str {
        match self {
            Self::Post { .. } => "portforward",
            Self::Exec { .. } => "exec",
        }
    }

    pub fn hints(&self) -> &[String] {
        match self {
            Self::Post { hints, .. } => hints,
            Self::Exec { .. } => &[],
        }
    }
}

/// At least one method, in the order in which to try them.
pub fn find(
    pod: &Pod,
    manifest: &Manifest,
    container: &Container,
    entry: Option<&CatalogEntry>,
) -> Result<Vec<Method>, ShutdownFailure> {
    let name = &container.name;
    let impossible =
        |why: String| ShutdownFailure::new(ShutdownReason::NoWayToStop, format!("{name} can't be stopped: {why}"));
    let annotated = annotated_port(pod, name).map_err(impossible)?;
    if let Some(entry) = entry {
        if is_unconfigured(pod, container, entry) {
            return Err(impossible(format!(
                "its catalog entry does not say how; give the entry {:?} an `http`, `exec` or `signal` in \
                 sidecars.catalog in the config file, or annotate the pod with {QUIT_PORTS}: {name}=PORT if it exits \
                 on POST /quitquitquit",
                entry.name
            )));
        }
        require_quit_endpoint(container, entry)?;
    }

    let endpoint = entry.and_then(|entry| entry.http.clone()).or(annotated.map(Endpoint::at));
    let address = endpoint.as_ref().map(|endpoint| endpoint.locate(manifest, name, annotated));
    let hint = endpoint.and_then(|endpoint| endpoint.hint);
    let mut candidates = Vec::new();
    if let Some(address) = address.clone() {
        candidates.push(address.and_then(|address| post(pod, manifest, address, hint)));
    }
    if let Some(entry) = entry {
        if !entry.command().is_empty() {
            candidates.push(exec(pod, manifest, entry.command(), address));
        }
        if let Some(configured) = entry.signal {
            candidates.push(signal(manifest, configured.as_ref()));
        }
    }

    let mut methods = Vec::new();
    let mut problems = Vec::new();
    for candidate in candidates {
        match candidate {
            Ok(method) => methods.push(method),
            Err(problem) => problems.push(problem),
        }
    }
    problems.dedup();
    if methods.is_empty() { Err(impossible(problems.join("; "))) } else { Ok(methods) }
}

/// Fails for an Istio proxy from before it had a quit endpoint.
fn require_quit_endpoint(container: &Container, entry: &CatalogEntry) -> Result<(), ShutdownFailure> {
    if entry.name == "istio"
        && let Some(found) = istio::too_old(&container.image)
    {
        let name = &container.name;
        let first = istio::FIRST_WITH_ENDPOINT;
        let message = format!("{name} is Istio {found}, which has no quit endpoint; upgrade to {first} or later");
        return Err(ShutdownFailure::new(ShutdownReason::SidecarTooOld, message));
    }
    Ok(())
}

/// Whether the pod's own annotation has an item for the container, even a malformed one.
pub fn is_annotated(pod: &Pod, container: &Container) -> bool {
    annotated_port(pod, &container.name) != Ok(None)
}

/// Whether the catalog knows the container as a sidecar, but nothing says how to stop it.
pub fn is_unconfigured(pod: &Pod, container: &Container, entry: &CatalogEntry) -> bool {
    entry.http.is_none() && entry.command().is_empty() && entry.signal.is_none() && !is_annotated(pod, container)
}

pub fn unknown(container: &Container) -> ShutdownFailure {
    let name = &container.name;
    let message = format!(
        "{name} has not ended and is not a sidecar that podherd knows; if it is one, add it to sidecars.catalog in \
         the config file, or annotate the pod with {QUIT_PORTS}: {name}=PORT if it exits on POST /quitquitquit"
    );
    ShutdownFailure::new(ShutdownReason::SidecarUnknown, message)
}

const HOST_NETWORK: &str =
    "the pod has hostNetwork, so its ports are the node's; give the sidecar a `signal` in sidecars.catalog";
const SANDBOXED: &str =
    "the pod has a runtimeClassName, and under gVisor or Kata only an `exec` or `signal` can reach it";

fn post(pod: &Pod, manifest: &Manifest, address: QuitAddress, hint: Option<String>) -> Result<Method, String> {
    if pod.host_network {
        return Err(HOST_NETWORK.into());
    }
    let mut hints = Vec::from_iter(hint);
    if manifest.spec.runtime_class_name.is_some() {
        hints.push(SANDBOXED.into());
    }
    Ok(Method::Post { address, hints })
}

fn exec(
    pod: &Pod,
    manifest: &Manifest,
    template: &[String],
    address: Option<Result<QuitAddress, String>>,
) -> Result<Method, String> {
    let mentions = |text: &str| template.iter().any(|word| word.contains(text));
    if pod.host_network && [PORT_PLACEHOLDER, "localhost", "127.0.0.1", "::1"].into_iter().any(mentions) {
        return Err(HOST_NETWORK.into());
    }
    if manifest.spec.host_pid {
        return Err("the pod has hostPID, so a command could hit the node's processes".into());
    }
    let port = match address {
        Some(address) if mentions(PORT_PLACEHOLDER) => address?.port.to_string(),
        _ => String::new(),
    };
    let command = template.iter().map(|word| word.replace(PORT_PLACEHOLDER, &port)).collect();
    Ok(Method::Exec { command, label: format!("exec `{}`", template.join(" ")) })
}

fn signal(manifest: &Manifest, name: &str) -> Result<Method, String> {
    if manifest.spec.host_pid || manifest.spec.share_process_namespace {
        return Err("the pod has hostPID or shareProcessNamespace, so PID 1 is not the sidecar".into());
    }
    // Uses the shell's own `kill`, since many images have a shell and no kill program.
    let command = vec!["sh".into(), "-c".into(), format!("kill -s {name} 1")];
    Ok(Method::Exec { command, label: format!("SIG{name} to PID 1 through `sh`") })
}
