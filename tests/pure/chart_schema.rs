//! The chart's schema for its value `config` is made from `Config`, so that Helm refuses the keys that podherd would.
//!
//! A type that derives `Deserialize` tells the deserializer what it expects: a struct with these fields, a list, a
//! number. `Probe` is a deserializer that goes down to one place in the configuration and notes what is expected there.

use std::{cell::Cell, env, fs, iter};

use podherd::app::config::Config;
use serde::{
    Deserialize, Deserializer,
    de::{
        self, IntoDeserializer, Visitor,
        value::{Error, MapDeserializer, SeqDeserializer},
    },
};
use serde_json::{Value, json};

const SCHEMA_FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/chart/values.schema.json");
/// The file's last definition.
const DEFINITION: &str = "\n    \"config\": ";

#[test]
fn the_charts_schema_has_the_keys_of_the_configuration() {
    let file = fs::read_to_string(SCHEMA_FILE).unwrap();
    let (before, _) = file.rsplit_once(DEFINITION).unwrap();
    let wanted = format!("{before}{DEFINITION}{}\n  }}\n}}\n", schema_at(&[]));
    if env::var_os("PODHERD_WRITE_SCHEMA").is_some() {
        fs::write(SCHEMA_FILE, wanted).unwrap();
    } else {
        assert!(
            file == wanted,
            "the schema is out of date; run PODHERD_WRITE_SCHEMA=1 cargo test --test pure chart_schema"
        );
    }
}

/// The JSON schema at `path`, with a line for each key. Any key may be absent or null, since the chart merges `config`
/// into a configuration of its own.
fn schema_at(path: &[&str]) -> String {
    let expected = Cell::new(Expected::Anything);
    let refusal = Config::deserialize(Probe { path, expected: &expected }).err().map(|error| error.to_string());
    let below = |step: &str| schema_at(&[path, &[step]].concat());
    let definition = |name: &str| format!(r##"{{"$ref": "#/definitions/{name}"}}"##);
    match expected.get() {
        Expected::Anything => "{}".into(),
        Expected::Flag => r#"{"type": ["boolean", "null"]}"#.into(),
        Expected::Integer => r#"{"type": ["integer", "null"]}"#.into(),
        Expected::Text if refusal.is_some_and(|why| why.contains("is not a duration")) => definition("period"),
        Expected::Text => definition("scalar"),
        Expected::OneOf(names) => {
            // Helm reads a bare True or False as a boolean.
            let flags = names.iter().filter_map(|name| name.parse().ok().map(Value::Bool));
            let values: Vec<_> = names.iter().map(|name| json!(name)).chain(flags).chain([Value::Null]).collect();
            format!(r#"{{"enum": {}}}"#, json!(values))
        }
        Expected::List => format!(r#"{{"type": ["array", "null"], "items": {}}}"#, below("item")),
        Expected::Map => format!(r#"{{"type": ["object", "null"], "additionalProperties": {}}}"#, below("key")),
        Expected::Struct(fields) => {
            let line = format!("\n{}", "  ".repeat(path.len() + 2));
            let properties: Vec<_> =
                fields.iter().map(|field| format!(r#"{line}  "{field}": {}"#, below(field))).collect();
            let properties = properties.join(",");
            format!(
                r#"{{"type": ["object", "null"], "additionalProperties": false, "properties": {{{properties}{line}}}}}"#
            )
        }
    }
}

type Names = &'static [&'static str];

#[derive(Clone, Copy)]
enum Expected {
    Anything,
    Flag,
    Integer,
    Text,
    OneOf(Names),
    List,
    Map,
    Struct(Names),
}

#[derive(Clone, Copy)]
struct Probe<'a> {
    /// The steps that are left: a key, or any word for a list's item.
    path: &'a [&'a str],
    expected: &'a Cell<Expected>,
}

impl Probe<'_> {
    fn stop<T>(self, expected: Expected) -> Result<T, Error> {
        self.expected.set(expected);
        Err(de::Error::custom("the probe has arrived"))
    }

    fn enter<'de, V: Visitor<'de>>(self, container: Expected, visitor: V) -> Result<V::Value, Error> {
        let Some((step, path)) = self.path.split_first() else { return self.stop(container) };
        let inner = Self { path, ..self };
        match container {
            Expected::List => visitor.visit_seq(SeqDeserializer::new(iter::once(inner))),
            _ => visitor.visit_map(MapDeserializer::new(iter::once((*step, inner)))),
        }
    }
}

impl IntoDeserializer<'_> for Probe<'_> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

macro_rules! stop_at {
    ($expected:expr, $($method:ident)*) => {$(
        fn $method<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Error> {
            self.stop($expected)
        }
    )*};
}

impl<'de> Deserializer<'de> for Probe<'_> {
    type Error = Error;

    stop_at!(Expected::Anything, deserialize_any);
    stop_at!(Expected::Flag, deserialize_bool);
    stop_at!(Expected::Integer, deserialize_i32 deserialize_i64 deserialize_u8 deserialize_u16 deserialize_u32 deserialize_u64);
    serde::forward_to_deserialize_any! {
        i8 i16 i128 u128 f32 f64 char bytes byte_buf unit unit_struct tuple tuple_struct identifier ignored_any
    }

    /// What a type says of an empty text tells whether it is a duration.
    fn deserialize_str<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.expected.set(Expected::Text);
        visitor.visit_str("")
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.deserialize_str(visitor)
    }

    fn deserialize_enum<V: Visitor<'de>>(self, _: &str, variants: Names, _: V) -> Result<V::Value, Error> {
        self.stop(Expected::OneOf(variants))
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_some(self)
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, _: &str, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_newtype_struct(self)
    }

    fn deserialize_seq<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.enter(Expected::List, visitor)
    }

    fn deserialize_map<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        self.enter(Expected::Map, visitor)
    }

    fn deserialize_struct<V: Visitor<'de>>(self, _: &str, fields: Names, visitor: V) -> Result<V::Value, Error> {
        self.enter(Expected::Struct(fields), visitor)
    }
}
