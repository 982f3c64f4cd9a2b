//! Finding a sidecar's quit endpoint in its pod's flags, env, ports and annotations.
//!
//! Those can hold secrets, so messages name where a value was found and never the value.

use std::{fmt, num::NonZeroU16};

use http::uri::PathAndQuery;
use serde::Deserialize;
use serde_json::Value;

use crate::{
    input::parse_yaml,
    model::{Launch, Manifest, Pod},
};

/// A comma list of `container=port`.
pub const QUIT_PORTS: &str = "podherd.dev/quit-ports";

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Endpoint {
    port: NonZeroU16,
    #[serde(default)]
    path: Path,
    #[serde(default)]
    port_from: Vec<SettingPlace>,
    #[serde(default)]
    path_from: Vec<SettingPlace>,
    /// How to switch the endpoint on.
    pub hint: Option<String>,
}

/// One pod's endpoint.
#[derive(Clone)]
pub struct QuitAddress {
    pub port: NonZeroU16,
    pub path: PathAndQuery,
    /// Such as "port 15020".
    pub port_label: String,
    pub path_label: String,
}

impl Endpoint {
    /// For a sidecar that only an annotation describes.
    pub fn at(port: NonZeroU16) -> Self {
        Self { port, path: Path::default(), port_from: Vec::new(), path_from: Vec::new(), hint: None }
    }

    /// `annotated` wins over every other source of the port.
    pub fn locate(
        &self,
        manifest: &Manifest,
        container: &str,
        annotated: Option<NonZeroU16>,
    ) -> Result<QuitAddress, String> {
        let first = |sources: &[SettingPlace]| {
            let launch = manifest.launch(container)?;
            sources.iter().find_map(|source| Some((source.to_string(), source.read(manifest, launch)?)))
        };
        let numbered = |port| (port, format!("port {port}"));
        let (port, port_label) = match (annotated, first(&self.port_from)) {
            (Some(port), _) => numbered(port),
            (None, None) => numbered(self.port),
            // An unreadable port is an error. The default is no fallback, since another container may own it.
            (None, Some((source, text))) => match text.trim().parse().map(NonZeroU16::new) {
                Ok(Some(port)) => (port, format!("the port in {source}")),
                Ok(None) => return Err(format!("{source} switches its endpoint off")),
                Err(_) => return Err(format!("podherd can read no port in {source}; name it in {QUIT_PORTS}")),
            },
        };
        let (Path(path), path_label) = match first(&self.path_from) {
            None => (self.path.clone(), self.path.0.to_string()),
            Some((source, text)) => {
                let path = text.try_into().map_err(|_| format!("podherd can read no URL path in {source}"))?;
                (path, format!("the path in {source}"))
            }
        };
        Ok(QuitAddress { port, path, port_label, path_label })
    }
}

/// The port that the pod's own annotation gives a container.
pub fn annotated_port(pod: &Pod, container: &str) -> Result<Option<NonZeroU16>, String> {
    let mut items = pod.meta.annotations.list(QUIT_PORTS).map(|item| item.split_once('=').unwrap_or((item, "")));
    let port = items.find(|(name, _)| name.trim() == container).map(|(_, port)| port.trim().parse());
    port.transpose().map_err(|_| format!("its item in {QUIT_PORTS} must be {container}=PORT, from 1 to 65535"))
}

#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct Path(PathAndQuery);

impl Default for Path {
    fn default() -> Self {
        Self(PathAndQuery::from_static("/quitquitquit"))
    }
}

impl TryFrom<String> for Path {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let is_plain = text.starts_with('/') && text.bytes().all(|byte| byte.is_ascii_graphic() && byte != b'#');
        let path = if is_plain { text.parse().ok() } else { None };
        path.map(Self).ok_or("a path must begin with '/' and hold only what a URL may")
    }
}

/// A place in a pod, written `kind:name`, or `kind:name#field` where the value is a YAML or JSON map.
#[derive(Clone, Debug, Deserialize)]
#[serde(try_from = "String")]
struct SettingPlace {
    kind: PlaceKind,
    name: String,
    field: Option<String>,
}

#[derive(Clone, Copy, Debug)]
enum PlaceKind {
    Flag,
    Env,
    Port,
    Annotation,
}

impl TryFrom<String> for SettingPlace {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (place, field) = text.split_once('#').map_or((&*text, None), |(place, field)| (place, Some(field.into())));
        let (kind, name) = match place.split_once(':').filter(|(_, name)| !name.is_empty()) {
            Some(("flag", name)) => (PlaceKind::Flag, name.trim_start_matches('-')),
            Some(("env", name)) => (PlaceKind::Env, name),
            Some(("port", name)) => (PlaceKind::Port, name),
            Some(("annotation", name)) => (PlaceKind::Annotation, name),
            _ => return Err(format!("{text:?} must be flag:NAME, env:NAME, port:NAME or annotation:NAME")),
        };
        Ok(Self { kind, name: name.into(), field })
    }
}

impl fmt::Display for SettingPlace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = match self.kind {
            PlaceKind::Flag => "flag --",
            PlaceKind::Env => "variable ",
            PlaceKind::Port => "container port ",
            PlaceKind::Annotation => "annotation ",
        };
        write!(f, "the {kind}{}", self.name)
    }
}

impl SettingPlace {
    /// `None` where the pod does not set it, and empty where it does but podherd can't see the value.
    fn read(&self, manifest: &Manifest, launch: &Launch) -> Option<String> {
        let name = self.name.as_str();
        let text = match self.kind {
            PlaceKind::Flag => flag(launch, name)?.into(),
            PlaceKind::Env => variable(launch, name)?.into(),
            PlaceKind::Port => launch.ports.iter().find(|port| port.name == name)?.container_port.to_string(),
            PlaceKind::Annotation => manifest.annotation(name)?.into(),
        };
        let Some(field) = &self.field else { return Some(text) };
        Some(match parse_yaml::<Value>(&text).ok()?.first()?.get(field)? {
            Value::Null => return None,
            Value::String(text) => text.clone(),
            other => other.to_string(),
        })
    }
}

fn variable<'a>(launch: &'a Launch, name: &str) -> Option<&'a str> {
    launch.env.iter().rfind(|variable| variable.name == name).map(|found| found.value.as_deref().unwrap_or_default())
}

/// The last `--name value` or `--name=value`, with one dash or two, also inside a shell's `-c`.
fn flag<'a>(launch: &'a Launch, name: &str) -> Option<&'a str> {
    let words = launch.command.iter().chain(&launch.args).flat_map(|argument| argument.split_whitespace());
    let following = words.clone().skip(1).chain([""]);
    let values = words.zip(following).filter_map(|(word, next)| {
        let rest = word.strip_prefix('-')?.trim_start_matches('-').strip_prefix(name)?;
        if rest.is_empty() { Some(next) } else { rest.strip_prefix('=') }
    });
    let value = values.last()?.trim_matches(['"', '\'', ';']);
    // The kubelet expands `$(NAME)`.
    let reference = value.strip_prefix("$(").and_then(|rest| rest.strip_suffix(')'));
    Some(reference.and_then(|name| variable(launch, name)).unwrap_or(value))
}
