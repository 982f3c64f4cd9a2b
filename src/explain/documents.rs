//! Reading what kubectl prints: JSON or YAML; objects, lists or watch events; one or many.

use anyhow::{Context, bail};
use serde_json::Value;

use crate::{
    cluster::wire::{Decoder, Encoded, Kind},
    input,
    model::{Event, Node, Pod, Service},
};

#[derive(Clone, Debug)]
pub enum Object {
    Pod(Box<Pod>),
    Event(Event),
    Node(Node),
    Service(Service),
}

#[derive(Clone, Debug)]
pub struct Item {
    pub object: Object,
    pub is_deleted: bool,
    /// It is a watch event in a file that also has pods, so its place among them means something.
    pub is_ordered: bool,
}

/// The objects that bear on verdicts. Other kinds are passed over.
pub fn parse(text: &str, decoder: &Decoder) -> anyhow::Result<Vec<Item>> {
    let documents: Vec<Value> = if text.trim_start().starts_with(['{', '[']) {
        serde_json::Deserializer::from_str(text)
            .into_iter()
            .collect::<Result<_, _>>()
            .context("it is not valid JSON")?
    } else {
        input::parse_yaml(text).context("it is not valid YAML")?
    };
    let mut reader = Reader { decoder, items: Vec::new() };
    for (index, document) in documents.iter().enumerate() {
        reader.read(document, None, None).with_context(|| format!("document {}", index + 1))?;
    }
    let mut items = reader.items;
    if !items.iter().any(|item| matches!(item.object, Object::Pod(_))) {
        items.iter_mut().for_each(|item| item.is_ordered = item.is_deleted);
    }
    Ok(items)
}

struct Reader<'a> {
    decoder: &'a Decoder,
    items: Vec<Item>,
}

impl Reader<'_> {
    /// The items of a typed list leave out their kind, which `list_kind` then gives.
    fn read(&mut self, value: &Value, list_kind: Option<&str>, event_type: Option<&str>) -> anyhow::Result<()> {
        let kind = value["kind"].as_str().or(list_kind);
        if let Some(values) = value.as_array().or(value["items"].as_array()) {
            let kind = kind.and_then(|kind| kind.strip_suffix("List")).filter(|kind| !kind.is_empty());
            for (index, value) in values.iter().enumerate() {
                self.read(value, kind, event_type).with_context(|| format!("item {}", index + 1))?;
            }
            return Ok(());
        }
        let object = match (kind, value["type"].as_str()) {
            (None | Some("WatchEvent"), Some("BOOKMARK" | "ERROR")) => return Ok(()),
            (None | Some("WatchEvent"), Some(event_type @ ("ADDED" | "MODIFIED" | "DELETED")))
                if value["object"].is_object() =>
            {
                return self.read(&value["object"], None, Some(event_type));
            }
            (Some("Pod"), _) => {
                let pod: Pod = self.decode(value)?;
                if pod.containers.is_empty() {
                    bail!("the pod {:?} has no spec.containers; is the file cut short?", pod.meta.name);
                }
                Object::Pod(pod.into())
            }
            (Some("Event"), Some("Warning")) => Object::Event(self.decode(value)?),
            (Some("Node"), _) => Object::Node(self.decode(value)?),
            (Some("Service"), _) => Object::Service(self.decode(value)?),
            (Some(_), _) => return Ok(()),
            (None, _) if value.is_null() => return Ok(()),
            (None, _) => bail!(
                "it is not a Kubernetes object or watch event; pass what `kubectl get -o yaml` or `-o json` prints"
            ),
        };
        self.items.push(Item { object, is_deleted: event_type == Some("DELETED"), is_ordered: event_type.is_some() });
        Ok(())
    }

    fn decode<K: Kind>(&self, value: &Value) -> anyhow::Result<K> {
        let json = serde_json::value::to_raw_value(value)?;
        let mut object: K = self.decoder.decode(&Encoded::json(&json)).map_err(|error| {
            // The position is one in the copy above, which nobody has seen.
            let error = error.to_string();
            let problem = error.rsplit_once(" at line ").map_or(&*error, |(problem, _)| problem);
            anyhow::anyhow!("{} is not valid among {}: {problem}", value["metadata"]["name"], K::PLURAL)
        })?;
        let meta = object.meta_mut();
        if meta.uid.is_empty() {
            meta.uid = format!("{}/{}", meta.namespace, meta.name).into();
        }
        Ok(object)
    }
}
