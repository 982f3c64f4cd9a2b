//! Turns a JSON or YAML document into compact JSON whose keys are spelled as Kubernetes spells them.
//!
//! Client libraries write `snake_case` or `PascalCase`, as the Python client's `to_dict()` does, and left alone those
//! fields would read as absent. Each value is written as it is read, since building a tree would take most of the time.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer, Serialize,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};

/// Fields whose keys are the user's own.
const OPAQUE: [&str; 7] = ["labels", "annotations", "selector", "limits", "requests", "nodeSelector", "data"];
/// It is large, and never read.
const UNREAD: &str = "managedFields";
/// Any other field is left out if it is null, so that of two spellings of it, the one with a value counts.
const KEPT_IF_NULL: [&str; 2] = ["kind", "items"];

/// The JSON of one document.
pub struct Respelled(pub Vec<u8>);

impl<'de> Deserialize<'de> for Respelled {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let mut json = Vec::new();
        Copier { json: &mut json, is_opaque: false }.deserialize(input)?;
        Ok(Self(json))
    }
}

/// Appends one value to `json`.
struct Copier<'a> {
    json: &'a mut Vec<u8>,
    is_opaque: bool,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Key<'a>(#[serde(borrow)] Cow<'a, str>);

impl Copier<'_> {
    fn write<E: Error>(&mut self, scalar: impl Serialize) -> Result<(), E> {
        serde_json::to_writer(&mut *self.json, &scalar).map_err(E::custom)
    }

    /// Ends a list or a map, in which each member is followed by a comma.
    fn close(self, bracket: u8) {
        self.json.pop_if(|last| *last == b',');
        self.json.push(bracket);
    }
}

impl<'de> DeserializeSeed<'de> for Copier<'_> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, input: D) -> Result<(), D::Error> {
        input.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Copier<'_> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value that JSON can have")
    }

    fn visit_unit<E: Error>(mut self) -> Result<(), E> {
        self.write(())
    }

    fn visit_none<E: Error>(self) -> Result<(), E> {
        self.visit_unit()
    }

    fn visit_bool<E: Error>(mut self, value: bool) -> Result<(), E> {
        self.write(value)
    }

    fn visit_i64<E: Error>(mut self, value: i64) -> Result<(), E> {
        self.write(value)
    }

    fn visit_u64<E: Error>(mut self, value: u64) -> Result<(), E> {
        self.write(value)
    }

    fn visit_f64<E: Error>(mut self, value: f64) -> Result<(), E> {
        self.write(value)
    }

    fn visit_str<E: Error>(mut self, value: &str) -> Result<(), E> {
        self.write(value)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
        self.json.push(b'[');
        while items.next_element_seed(Copier { json: self.json, is_opaque: self.is_opaque })?.is_some() {
            self.json.push(b',');
        }
        self.close(b']');
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut fields: A) -> Result<(), A::Error> {
        self.json.push(b'{');
        while let Some(Key(key)) = fields.next_key()? {
            let key = if self.is_opaque { &*key } else { &kubernetes_spelling(&key) };
            if !self.is_opaque && key == UNREAD {
                fields.next_value::<IgnoredAny>()?;
                continue;
            }
            let field_start = self.json.len();
            self.write(key)?;
            self.json.push(b':');
            let value_start = self.json.len();
            fields.next_value_seed(Copier { json: self.json, is_opaque: self.is_opaque || OPAQUE.contains(&key) })?;
            if self.json[value_start..] == *b"null" && !self.is_opaque && !KEPT_IF_NULL.contains(&key) {
                self.json.truncate(field_start);
            } else {
                self.json.push(b',');
            }
        }
        self.close(b'}');
        Ok(())
    }
}

fn kubernetes_spelling(key: &str) -> Cow<'_, str> {
    let name = camel_case(key);
    match &*name {
        "podIp" => "podIP".into(),
        "podIps" => "podIPs".into(),
        "providerId" => "providerID".into(),
        "uID" => "uid".into(),
        "iP" => "ip".into(),
        _ => name,
    }
}

fn camel_case(key: &str) -> Cow<'_, str> {
    if !key.contains('_') && !key.starts_with(|first: char| first.is_ascii_uppercase()) {
        return key.into();
    }
    let mut name = String::with_capacity(key.len());
    for word in key.split('_').filter(|word| !word.is_empty()) {
        let mut letters = word.chars();
        let first = letters.next().unwrap_or_default();
        name.push(if name.is_empty() { first.to_ascii_lowercase() } else { first.to_ascii_uppercase() });
        name.extend(letters);
    }
    name.into()
}
