//! JSON that is made while it is written. As a `Value`, a list of log-probabilities takes twenty times its text.

use serde::ser::{Serialize, SerializeMap, Serializer};
use serde_json::Value;

/// An array whose items exist one at a time.
pub struct Each<I>(pub I);

impl<I: Iterator<Item: Serialize> + Clone> Serialize for Each<I> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.0.clone())
    }
}

/// An object with one more field, if there is a value for it. That replaces any field of the same name.
pub struct With<T>(pub Value, pub &'static str, pub Option<T>);

impl<T: Serialize> Serialize for With<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let (Self(object, name, value), mut map) = (self, serializer.serialize_map(None)?);
        let mut kept = object.as_object().into_iter().flatten().filter(|(key, _)| value.is_none() || key != name);
        kept.try_for_each(|(key, value)| map.serialize_entry(key, value))?;
        value.iter().try_for_each(|value| map.serialize_entry(name, value))?;
        map.end()
    }
}

pub fn to_text(document: &impl Serialize) -> String {
    serde_json::to_string(document).expect("an answer is plain data")
}
