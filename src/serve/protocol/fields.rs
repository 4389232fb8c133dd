//! Reads a JSON object field by field. `null` is absent, and an error names its field.

use std::cell::RefCell;
use std::fmt::Display;
use std::ops::RangeInclusive;

use serde_json::{Map, Value};

use super::table::GROUPS;
use crate::format::quoted;
use crate::serve::error::{ApiError, Result};

/// Keys of an object. One such as `reasoning.effort` reaches into a group.
pub type Names = &'static [&'static str];

pub struct Fields<'a> {
    pub map: &'a Map<String, Value>,
    /// Such as `messages[2].`, or empty at the top.
    prefix: String,
    read: RefCell<Vec<&'static str>>,
}

impl<'a> Fields<'a> {
    pub fn of_request(map: &'a Map<String, Value>) -> Self {
        Self { map, prefix: String::new(), read: RefCell::default() }
    }

    fn nested(value: &'a Value, path: String) -> Result<Self> {
        let map = value.as_object().ok_or_else(|| ApiError::in_field(&path, "must be an object"))?;
        Ok(Self { map, prefix: path + ".", read: RefCell::default() })
    }

    pub fn error(&self, key: &str, problem: impl Display) -> ApiError {
        ApiError::in_field(format!("{}{key}", self.prefix), problem)
    }

    pub fn unsupported(&self, key: &str, value: &str) -> ApiError {
        self.error(key, format_args!("is {}, which this server does not support", quoted(value)))
    }

    pub fn get(&self, key: &'static str) -> Option<&'a Value> {
        self.read.borrow_mut().push(key);
        let value = match key.split_once('.') {
            Some((group, inner)) => self.map.get(group)?.get(inner),
            None => self.map.get(key),
        };
        value.filter(|value| !value.is_null())
    }

    /// A field of any type, for [`Self::required`].
    pub fn any(&self, key: &'static str) -> Result<Option<&'a Value>> {
        Ok(self.get(key))
    }

    /// The first of a setting's names that the request has, or else the first of all. The others count as read.
    pub fn spelling(&self, names: Names) -> &'static str {
        self.pass_over(names);
        let is_given =
            |name: &&'static str| self.get(name).is_some_and(|value| !(GROUPS.contains(name) && value.is_object()));
        names.iter().copied().find(is_given).unwrap_or(names[0])
    }

    /// Marks fields that have no effect on this request.
    pub fn pass_over(&self, keys: Names) {
        self.read.borrow_mut().extend(keys);
    }

    /// The fields that nothing has asked for, with those of each group in its place.
    pub fn unread(&self) -> Vec<(String, &'a Value)> {
        let mut unread = Vec::new();
        for (key, value) in self.map {
            match value.as_object().filter(|_| GROUPS.contains(&key.as_str())) {
                Some(group) => unread.extend(group.iter().map(|(inner, value)| (format!("{key}.{inner}"), value))),
                None => unread.push((key.clone(), value)),
            }
        }
        let read = self.read.borrow();
        unread.retain(|(name, _)| !read.contains(&name.as_str()));
        unread
    }

    pub fn typed<T>(
        &self,
        key: &'static str,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        let wrong = || self.error(key, format_args!("must be {expected}"));
        self.get(key).map(|value| convert(value).ok_or_else(wrong)).transpose()
    }

    pub fn required<T>(&self, key: &'static str, read: fn(&Self, &'static str) -> Result<Option<T>>) -> Result<T> {
        read(self, key)?.ok_or_else(|| self.error(key, "is missing"))
    }

    pub fn text(&self, key: &'static str) -> Result<Option<&'a str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn flag(&self, key: &'static str) -> Result<Option<bool>> {
        self.typed(key, "true or false", Value::as_bool)
    }

    pub fn number(&self, key: &'static str, range: RangeInclusive<f32>) -> Result<Option<f32>> {
        let expected = format_args!("a number from {} to {}", range.start(), range.end());
        self.typed(key, expected, |value| Some(value.as_f64()? as f32).filter(|number| range.contains(number)))
    }

    pub fn count(&self, key: &'static str, range: RangeInclusive<usize>) -> Result<Option<usize>> {
        let expected = match *range.end() {
            usize::MAX => format!("a whole number, at least {}", range.start()),
            most => format!("a whole number from {} to {most}", range.start()),
        };
        // Sliders in chat pages send 40.0 for 40.
        let whole = |value: &Value| value.as_f64().filter(|number| number.fract() == 0.0 && *number >= 0.0);
        self.typed(key, expected, |value| Some(whole(value)? as usize).filter(|count| range.contains(count)))
    }

    /// Whether the field is -1, which clients of llama.cpp and vLLM send for "no limit" or "none".
    pub fn is_minus_one(&self, key: &'static str) -> bool {
        self.get(key).is_some_and(|value| value.as_i64() == Some(-1))
    }

    pub fn object(&self, key: &'static str) -> Result<Option<Self>> {
        self.get(key).map(|value| Self::nested(value, format!("{}{key}", self.prefix))).transpose()
    }

    pub fn list(&self, key: &'static str) -> Result<Option<&'a Vec<Value>>> {
        self.typed(key, "an array", Value::as_array)
    }

    pub fn objects(&self, key: &'static str) -> Result<Option<Vec<Self>>> {
        let nested = |(index, item)| Self::nested(item, format!("{}{key}[{index}]", self.prefix));
        self.list(key)?.map(|items| items.iter().enumerate().map(nested).collect()).transpose()
    }

    /// The `type` of a part, a block or a tool.
    pub fn kind(&self) -> Result<&'a str> {
        self.required("type", Self::text)
    }

    pub fn schema(&self, key: &'static str) -> Result<Option<Value>> {
        self.typed(key, "a JSON schema, which is an object", |value| value.is_object().then(|| value.clone()))
    }
}
