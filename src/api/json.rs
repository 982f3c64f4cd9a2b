//! Where proto3 JSON differs from what serde derives. `build.rs` names one of these for each such field.

use std::{collections::BTreeMap, fmt::Display};

use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use serde::{Serialize, Serializer};

pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// A 64-bit number is a string, since JavaScript's numbers can't hold it.
pub fn text<S: Serializer>(value: &impl Display, json: S) -> Result<S::Ok, S::Error> {
    json.collect_str(value)
}

/// prost displays a time and a duration as proto3 JSON has them.
pub fn optional_text<S: Serializer>(value: &Option<impl Display>, json: S) -> Result<S::Ok, S::Error> {
    match value {
        Some(value) => json.collect_str(value),
        None => json.serialize_none(),
    }
}

pub fn texts_by_key<S: Serializer>(map: &BTreeMap<String, i64>, json: S) -> Result<S::Ok, S::Error> {
    json.collect_map(map.iter().map(|(key, value)| (key, value.to_string())))
}

pub fn base64<S: Serializer>(bytes: &[u8], json: S) -> Result<S::Ok, S::Error> {
    json.collect_str(&Base64Display::new(bytes, &BASE64_STANDARD))
}

pub fn name<E: TryFrom<i32> + Serialize, S: Serializer>(number: &i32, json: S) -> Result<S::Ok, S::Error> {
    EnumValue::<E>::of(*number).serialize(json)
}

pub fn names<E: TryFrom<i32> + Serialize, S: Serializer>(numbers: &[i32], json: S) -> Result<S::Ok, S::Error> {
    json.collect_seq(numbers.iter().copied().map(EnumValue::<E>::of))
}

#[derive(Serialize)]
#[serde(untagged)]
enum EnumValue<E> {
    Named(E),
    /// A newer server has sent it.
    Unknown(i32),
}

impl<E: TryFrom<i32>> EnumValue<E> {
    fn of(number: i32) -> Self {
        E::try_from(number).map_or(Self::Unknown(number), Self::Named)
    }
}

#[cfg(test)]
mod tests {
    use prost::{Message, Name};
    use prost_reflect::{DescriptorPool, DynamicMessage, Kind, MapKey, MessageDescriptor, Value};

    use super::*;
    use crate::api::*;

    fn random_message(descriptor: &MessageDescriptor, random: &mut fastrand::Rng) -> DynamicMessage {
        let mut message = DynamicMessage::new(descriptor.clone());
        for field in descriptor.fields() {
            let count = random.usize(..3);
            let value = match field.kind() {
                _ if count == 0 => continue,
                Kind::Message(entry) if field.is_map() => {
                    let kind = entry.map_entry_value_field().kind();
                    let pair = |number| (MapKey::String("k".repeat(number)), random_value(&kind, random));
                    Value::Map((0..count).map(pair).collect())
                }
                kind if field.is_list() => Value::List((0..count).map(|_| random_value(&kind, random)).collect()),
                kind => random_value(&kind, random),
            };
            message.set_field(&field, value);
        }
        message
    }

    fn random_value(kind: &Kind, random: &mut fastrand::Rng) -> Value {
        let number = random.choice([0, 1, 2, 5000, 7_000_000, 999_999_999]).unwrap();
        match kind {
            Kind::Bool => Value::Bool(random.bool()),
            Kind::Int32 => Value::I32(number),
            Kind::Int64 => Value::I64(number.into()),
            Kind::Double => Value::F64(f64::from(number) / 8.0),
            Kind::String => Value::String("é\"\n".repeat(random.usize(..3))),
            Kind::Bytes => Value::Bytes(vec![0xfb; random.usize(..5)].into()),
            Kind::Enum(_) => Value::EnumNumber(random.i32(0..25)),
            Kind::Message(descriptor) => Value::Message(random_message(descriptor, random)),
            other => panic!("the contract has a new kind of field: {other:?}"),
        }
    }

    fn check<M: Message + Name + Default + Serialize>(pool: &DescriptorPool) {
        let descriptor = pool.get_message_by_name(&M::full_name()).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..50 {
            let expected = random_message(&descriptor, &mut random);
            let message: M = expected.transcode_to().unwrap();
            assert_eq!(serde_json::to_value(message).unwrap(), serde_json::to_value(expected).unwrap());
        }
    }

    #[test]
    fn messages_serialize_as_another_implementation_of_proto3_json_has_them() {
        let pool = DescriptorPool::decode(DESCRIPTORS).unwrap();
        check::<WatchTaskStatesResponse>(&pool);
        check::<WatchJobStatesResponse>(&pool);
        check::<ListTasksRequest>(&pool);
        check::<ListTasksResponse>(&pool);
        check::<ListJobsResponse>(&pool);
        check::<ListCronJobsResponse>(&pool);
        check::<SummarizeTasksResponse>(&pool);
        check::<GetServerInfoResponse>(&pool);
        check::<GetTaskLogsResponse>(&pool);
        check::<DrainNodesResponse>(&pool);
    }
}
