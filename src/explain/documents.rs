//! Reading what kubectl prints: JSON or YAML; objects, lists or watch events; one or many.

use anyhow::{Context, anyhow, bail};
use serde::{Deserialize, Deserializer};
use serde_json::{Value, value::RawValue};

use super::respelling::Respelled;
use crate::{
    cluster::wire::{Decoder, Encoded, WireObject},
    input,
    model::{Event, Job, Node, Pod, Service},
};

const WHAT_TO_PASS: &str = "pass what `kubectl get pod,events -o yaml` or `-o json` prints";

#[derive(Clone, Debug)]
pub enum InputObject {
    Pod(Box<Pod>),
    Event(Event),
    Node(Node),
    Service(Service),
    Job(Box<Job>),
    /// Something that was not read: which, and why not.
    Skipped(String),
}

#[derive(Clone, Debug)]
pub struct InputItem {
    pub object: InputObject,
    pub is_deleted: bool,
    /// Whether its order among the pods matters, as it does for a watch event in a file that also has pods.
    pub is_ordered: bool,
}

/// Every object of the text, in order.
pub fn parse(text: &str, decoder: &Decoder) -> anyhow::Result<Vec<InputItem>> {
    let mut reader = DocumentReader { decoder, items: Vec::new() };
    for (index, document) in split(text)?.enumerate() {
        let Respelled(json) = document?;
        let place = Location { name: format!("document {}", index + 1), list_kind: None, event_type: None };
        reader.read(serde_json::from_slice(&json)?, &place)?;
    }
    let mut items = reader.items;
    if !items.iter().any(|item| matches!(item.object, InputObject::Pod(_))) {
        for item in &mut items {
            item.is_ordered = item.is_deleted;
        }
    }
    Ok(items)
}

fn split(text: &str) -> anyhow::Result<Box<dyn Iterator<Item = anyhow::Result<Respelled>> + '_>> {
    let start = text.trim_start();
    if start.starts_with("Name: ") && text.contains("\nNamespace: ") {
        bail!("it is the text of `kubectl describe`, which leaves out too much; {WHAT_TO_PASS}");
    }
    if start.trim_start_matches('[').starts_with("{'") {
        bail!("it is a printed Python dict; write it with json.dumps(pod.to_dict(), default=str), or {WHAT_TO_PASS}");
    }
    if start.starts_with(['{', '[']) {
        let documents = serde_json::Deserializer::from_str(text).into_iter();
        let invalid = |error| anyhow!("it is not valid JSON: {error}; {WHAT_TO_PASS}");
        return Ok(Box::new(documents.map(move |document| document.map_err(invalid))));
    }
    let documents =
        input::parse_yaml(text).map_err(|error| anyhow!("it is not valid YAML: {error}; {WHAT_TO_PASS}"))?;
    Ok(Box::new(documents.into_iter().map(Ok)))
}

/// The fields that say what a value is. Any of them can be of the wrong type, and the large ones are left as text.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", bound(deserialize = "'de: 'a"))]
struct Outline<'a> {
    #[serde(deserialize_with = "even_if_null")]
    kind: Option<Value>,
    api_version: Value,
    metadata: Option<&'a RawValue>,
    spec: Option<&'a RawValue>,
    status: Option<&'a RawValue>,
    /// Of a list.
    #[serde(deserialize_with = "even_if_null")]
    items: Option<&'a RawValue>,
    /// These two are of a watch event.
    r#type: Value,
    object: Option<&'a RawValue>,
    /// Of an Event, in its two forms.
    involved_object: Option<Value>,
    regarding: Value,
}

fn even_if_null<'de, D: Deserializer<'de>, T: Deserialize<'de>>(json: D) -> Result<Option<T>, D::Error> {
    T::deserialize(json).map(Some)
}

impl Outline<'_> {
    fn name(&self) -> Value {
        tree(self.metadata).get("name").cloned().unwrap_or_default()
    }
}

fn is_map(value: &RawValue) -> bool {
    value.get().starts_with('{')
}

fn is_array(value: &RawValue) -> bool {
    value.get().starts_with('[')
}

/// Reads a value whole. That is slow, and so only for rare cases.
fn tree(value: Option<&RawValue>) -> Value {
    value.and_then(|value| serde_json::from_str(value.get()).ok()).unwrap_or_default()
}

/// An error's line and column refer to the respelled JSON, not to the user's file.
fn without_position(error: impl ToString) -> String {
    let error = error.to_string();
    error.rsplit_once(" at line ").map_or(&*error, |(problem, _)| problem).into()
}

/// Where in the input a value stands.
struct Location<'a> {
    /// Such as "document 2: item 5".
    name: String,
    /// The items of a typed list leave out their kind, which the list then gives.
    list_kind: Option<&'a str>,
    /// The type of the watch event that holds the value.
    event_type: Option<&'a str>,
}

struct DocumentReader<'a> {
    decoder: &'a Decoder,
    items: Vec<InputItem>,
}

impl DocumentReader<'_> {
    fn read(&mut self, value: &RawValue, place: &Location<'_>) -> anyhow::Result<()> {
        let mut outline = Outline::default();
        if is_map(value) {
            let invalid = |error| anyhow!("{}: {}", place.name, without_position(error));
            outline = serde_json::from_str(value.get()).map_err(invalid)?;
        }
        let kind = outline.kind.as_ref().and_then(Value::as_str).filter(|kind| !kind.is_empty()).or(place.list_kind);
        if let Some(list) = [Some(value), outline.items].into_iter().flatten().find(|it| is_array(it)) {
            let list_kind = kind.and_then(|kind| kind.strip_suffix("List")).filter(|kind| !kind.is_empty());
            for (index, value) in serde_json::from_str::<Vec<&RawValue>>(list.get())?.into_iter().enumerate() {
                let name = format!("{}: item {}", place.name, index + 1);
                self.read(value, &Location { name, list_kind, event_type: place.event_type })?;
            }
            return Ok(());
        }
        let is_null = |value: &RawValue| value.get() == "null";
        let is_empty_list = kind.is_some_and(|kind| kind.ends_with("List")) && outline.items.is_some_and(is_null);
        let object = match (kind, outline.r#type.as_str()) {
            _ if is_null(value) || is_empty_list => return Ok(()),
            (None | Some("WatchEvent"), Some("BOOKMARK")) => return Ok(()),
            (None | Some("WatchEvent"), Some("ERROR")) => {
                let message = &tree(outline.object)["message"];
                InputObject::Skipped(format!(
                    "{}: the watch broke here, so versions may be missing: {message}",
                    place.name
                ))
            }
            (None | Some("WatchEvent"), Some(event_type @ ("ADDED" | "MODIFIED" | "DELETED")))
                if let Some(object) = outline.object.filter(|it| is_map(it)) =>
            {
                let inner = Location { name: place.name.clone(), list_kind: None, event_type: Some(event_type) };
                return self.read(object, &inner);
            }
            (Some(kind), _) => self.read_object(kind, value, &outline, place).with_context(|| place.name.clone())?,
            // The Python client gives the items of a list a `kind` of None.
            (None, _) if outline.kind == Some(Value::Null) && tree(outline.spec)["containers"].is_array() => {
                self.read_object("Pod", value, &outline, place).with_context(|| place.name.clone())?
            }
            (None, _) if outline.metadata.is_some_and(is_map) => bail!("{}: it has no `kind`, such as Pod", place.name),
            (None, _) => bail!("{}: it is not a Kubernetes object or watch event; {WHAT_TO_PASS}", place.name),
        };
        let is_deleted = place.event_type == Some("DELETED");
        self.items.push(InputItem { object, is_deleted, is_ordered: place.event_type.is_some() });
        Ok(())
    }

    fn read_object(
        &self,
        kind: &str,
        value: &RawValue,
        outline: &Outline<'_>,
        place: &Location<'_>,
    ) -> anyhow::Result<InputObject> {
        let skipped = |why: &str| {
            let name = outline.name();
            InputObject::Skipped(format!("{}: {kind} {:?}: {why}", place.name, name.as_str().unwrap_or_default()))
        };
        Ok(match kind {
            "Pod" => {
                let pod: Pod = self.decode(value, outline)?;
                if pod.containers.is_empty() {
                    bail!("the pod {:?} has no spec.containers; is the file cut short?", pod.meta.name);
                }
                match missing_from_pod(&pod, outline)? {
                    Some(problem) => skipped(&format!("{problem}; {WHAT_TO_PASS}")),
                    None => InputObject::Pod(pod.into()),
                }
            }
            "Event" => InputObject::Event(self.read_event(value, outline)?),
            "Node" => InputObject::Node(self.decode(value, outline)?),
            "Service" => InputObject::Service(self.decode(value, outline)?),
            "Job" if outline.api_version.as_str().is_none_or(|version| version == "batch/v1") => {
                InputObject::Job(Box::new(self.decode(value, outline)?))
            }
            _ => skipped("only the kinds Pod, Event, Node, Service and batch/v1 Job bear on a verdict"),
        })
    }

    /// An Event that was trimmed by hand may lack its namespace, or its pod's kind or UID.
    fn read_event(&self, value: &RawValue, outline: &Outline<'_>) -> anyhow::Result<Event> {
        let mut event: Event = self.decode(value, outline)?;
        let subject = outline.involved_object.as_ref().unwrap_or(&outline.regarding);
        if event.meta.namespace.is_empty() {
            event.meta.namespace = subject["namespace"].as_str().unwrap_or_default().into();
        }
        if subject["kind"].is_null() {
            event.pod_uid = subject["uid"].as_str().unwrap_or_default().into();
        }
        let by_name = format!("{}/{}", event.meta.namespace, subject["name"].as_str().unwrap_or_default());
        let uid = subject["uid"].as_str().filter(|uid| !uid.is_empty()).unwrap_or(&by_name);
        match subject["kind"].as_str() {
            Some("Pod") => event.pod_uid = uid.into(),
            // A server keeps few of an owner's Events, but here they are not to be named as strays.
            Some(_) if event.owner_uid.is_empty() => event.owner_uid = uid.into(),
            _ => {}
        }
        Ok(event)
    }

    fn decode<K: WireObject>(&self, value: &RawValue, outline: &Outline<'_>) -> anyhow::Result<K> {
        let invalid =
            |error| anyhow!("{} is not valid among {}: {}", outline.name(), K::PLURAL, without_position(error));
        let mut object: K = self.decoder.decode(&Encoded::json(value)).map_err(invalid)?;
        let meta = object.meta_mut();
        if meta.uid.is_empty() {
            meta.uid = format!("{}/{}", meta.namespace, meta.name).into();
        }
        Ok(object)
    }
}

/// The fields of a pod for whose absence the decoder has a guess.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GivenSpec {
    restart_policy: Value,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GivenStatus {
    container_statuses: Vec<GivenContainer>,
    init_container_statuses: Vec<GivenContainer>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GivenContainer {
    name: Value,
    state: GivenState,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct GivenState {
    terminated: Option<GivenExit>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct GivenExit {
    exit_code: Option<i32>,
}

/// What the API server always sends and this pod lacks, where guessing it could give a wrong verdict.
fn missing_from_pod(pod: &Pod, outline: &Outline<'_>) -> serde_json::Result<Option<String>> {
    let spec: GivenSpec = serde_json::from_str(outline.spec.map_or("{}", RawValue::get))?;
    if !matches!(spec.restart_policy.as_str(), Some("Never" | "OnFailure" | "Always")) {
        return Ok(Some("it has no valid spec.restartPolicy, which decides whether an exit is final".into()));
    }
    let status: GivenStatus = serde_json::from_str(outline.status.map_or("{}", RawValue::get))?;
    for container in status.container_statuses.iter().chain(&status.init_container_statuses) {
        let name = container.name.as_str().unwrap_or_default();
        if pod.container(name).is_none() {
            return Ok(Some(format!("it has a status for the container {name:?}, which its spec lacks")));
        }
        if container.state.terminated.as_ref().is_some_and(|exit| exit.exit_code.is_none()) {
            return Ok(Some(format!("the container {name:?} has terminated, but has no exitCode")));
        }
    }
    Ok(None)
}
