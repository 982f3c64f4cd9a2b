//! Text with `{source:name|default}` placeholders, for keys and attributes.

use std::{borrow::Cow, fmt};

use crate::model::{Node, Pod, Service};

#[derive(Clone, Debug, PartialEq, serde::Deserialize)]
#[serde(try_from = "String")]
pub struct Template {
    text: String,
    parts: Vec<Part>,
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Literal(String),
    Value { source: Placeholder, default: Option<String> },
}

#[derive(Clone, Debug, PartialEq)]
pub enum Placeholder {
    Cluster,
    Namespace,
    PodName,
    PodIp,
    Label(String),
    Annotation(String),
    NodeLabel(String),
    NodeAnnotation(String),
    Service,
    ServicePort(String),
}

/// The objects that values come from.
#[derive(Clone, Copy)]
pub struct Sources<'a> {
    pub cluster: &'a str,
    pub pod: &'a Pod,
    pub node: Option<&'a Node>,
    pub service: Option<&'a Service>,
}

#[derive(Debug, PartialEq)]
pub enum Unfilled {
    /// The object is there and has no such value.
    Unset,
    /// The node, Service or address is not there, and may have been before.
    SourceGone,
}

impl Template {
    pub fn of(source: Placeholder) -> Self {
        Self { text: String::new(), parts: vec![Part::Value { source, default: None }] }
    }

    pub fn render(&self, sources: Sources<'_>) -> Result<String, Unfilled> {
        let mut text = String::with_capacity(128);
        for part in &self.parts {
            match part {
                Part::Literal(literal) => text.push_str(literal),
                Part::Value { source, default } => match (source.read(sources), default) {
                    (Ok(value), _) => text.push_str(&value),
                    (Err(Unfilled::Unset), Some(default)) => text.push_str(default),
                    (Err(unfilled), _) => return Err(unfilled),
                },
            }
        }
        Ok(text)
    }

    pub fn pod_labels(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| match part {
            Part::Value { source: Placeholder::Label(name), .. } => Some(name.as_str()),
            _ => None,
        })
    }

    pub fn pod_annotations(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().filter_map(|part| match part {
            Part::Value { source: Placeholder::Annotation(name), .. } => Some(name.as_str()),
            _ => None,
        })
    }
}

impl Placeholder {
    fn parse(text: &str) -> Option<Self> {
        Some(match text.split_once(':') {
            None if text == "cluster" => Self::Cluster,
            None if text == "namespace" => Self::Namespace,
            None if text == "pod_name" => Self::PodName,
            None if text == "pod_ip" => Self::PodIp,
            None if text == "service" => Self::Service,
            Some(("label", name)) => Self::Label(name.into()),
            Some(("annotation", name)) => Self::Annotation(name.into()),
            Some(("node_label", name)) => Self::NodeLabel(name.into()),
            Some(("node_annotation", name)) => Self::NodeAnnotation(name.into()),
            Some(("service_port", name)) => Self::ServicePort(name.into()),
            _ => return None,
        })
    }

    fn read<'a>(&self, sources: Sources<'a>) -> Result<Cow<'a, str>, Unfilled> {
        let pod = sources.pod;
        let node = || sources.node.ok_or(Unfilled::SourceGone);
        let service = || sources.service.ok_or(Unfilled::SourceGone);
        let value = match self {
            Self::Cluster => Some(sources.cluster),
            Self::Namespace => Some(&*pod.meta.namespace),
            Self::PodName => Some(&*pod.meta.name),
            Self::PodIp => Some(&**pod.ips.first().ok_or(Unfilled::SourceGone)?),
            Self::Label(name) => pod.meta.labels.get(name),
            Self::Annotation(name) => pod.meta.annotations.get(name),
            Self::NodeLabel(name) => node()?.meta.labels.get(name),
            Self::NodeAnnotation(name) => node()?.meta.annotations.get(name),
            Self::Service => Some(&*service()?.meta.name),
            Self::ServicePort(name) => {
                let port = service()?.ports.iter().find(|(port, _)| port == name);
                return port.map(|(_, number)| number.to_string().into()).ok_or(Unfilled::Unset);
            }
        };
        value.map(Cow::Borrowed).ok_or(Unfilled::Unset)
    }
}

impl TryFrom<String> for Template {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let (mut parts, mut rest) = (Vec::new(), text.as_str());
        while let Some((literal, opened)) = rest.split_once('{') {
            let (placeholder, remainder) =
                opened.split_once('}').ok_or_else(|| format!("{text:?} has a '{{' that is never closed"))?;
            rest = remainder;
            let (source, default) = placeholder
                .split_once('|')
                .map_or((placeholder, None), |(source, default)| (source, Some(default.into())));
            let source = Placeholder::parse(source).ok_or_else(|| {
                format!(
                    "unknown placeholder {source:?}: use cluster, namespace, pod_name, pod_ip, service, \
                     or label, annotation, node_label, node_annotation or service_port with ':NAME'"
                )
            })?;
            parts.extend([Part::Literal(literal.into()), Part::Value { source, default }]);
        }
        parts.push(Part::Literal(rest.into()));
        Ok(Self { text, parts })
    }
}

impl fmt::Display for Template {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}
