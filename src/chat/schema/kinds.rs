//! Sets of JSON's types.

use std::ops::{BitAnd, BitOr};

use serde_json::Value;

use super::listed;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kinds(u8);

impl Kinds {
    pub const NONE: Self = Self(0);
    pub const NULL: Self = Self(1);
    pub const BOOLEAN: Self = Self(2);
    pub const INTEGER: Self = Self(4);
    /// The numbers that are not integers.
    pub const FRACTION: Self = Self(8);
    pub const NUMBER: Self = Self(4 | 8);
    pub const STRING: Self = Self(16);
    pub const ARRAY: Self = Self(32);
    pub const OBJECT: Self = Self(64);
    pub const ALL: Self = Self(127);

    /// Whether the two sets have a type in common.
    pub fn has(self, other: Self) -> bool {
        self & other != Self::NONE
    }

    /// The type of a value as it is written, so that `1.0` is no integer.
    pub fn of(value: &Value) -> Self {
        match value {
            Value::Null => Self::NULL,
            Value::Bool(_) => Self::BOOLEAN,
            Value::Number(number) if number.to_string().contains(['.', 'e', 'E']) => Self::FRACTION,
            Value::Number(_) => Self::INTEGER,
            Value::String(_) => Self::STRING,
            Value::Array(_) => Self::ARRAY,
            Value::Object(_) => Self::OBJECT,
        }
    }

    /// Tools that were written for Gemini have capitals, and those from Python may have its names.
    pub fn named(name: &Value) -> Option<Self> {
        Some(match &*name.as_str()?.to_ascii_lowercase() {
            "null" => Self::NULL,
            "boolean" | "bool" => Self::BOOLEAN,
            "integer" | "int" => Self::INTEGER,
            "number" | "float" => Self::NUMBER,
            "string" | "str" => Self::STRING,
            "array" | "list" => Self::ARRAY,
            "object" | "dict" => Self::OBJECT,
            _ => return None,
        })
    }

    /// What the `type` of a schema allows, with OpenAPI's `nullable`.
    pub(super) fn declared_by(schema: &Value) -> Self {
        let kinds = match &schema["type"] {
            names @ Value::Array(_) => listed(names).iter().filter_map(Self::named).collect(),
            name => Self::named(name).unwrap_or(Self::ALL),
        };
        if schema["nullable"] == true { kinds | Self::NULL } else { kinds }
    }

    /// People leave the type out where other keywords make it plain.
    pub(super) fn implied_by(keyword: &str) -> Self {
        match keyword {
            "properties" | "required" | "additionalProperties" | "patternProperties" => Self::OBJECT,
            "items" | "prefixItems" | "minItems" | "maxItems" => Self::ARRAY,
            "pattern" | "minLength" | "maxLength" => Self::STRING,
            "minimum" | "maximum" | "exclusiveMinimum" | "exclusiveMaximum" | "multipleOf" => Self::NUMBER,
            _ => Self::NONE,
        }
    }
}

impl BitOr for Kinds {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Kinds {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl FromIterator<Self> for Kinds {
    fn from_iter<I: IntoIterator<Item = Self>>(sets: I) -> Self {
        sets.into_iter().fold(Self::NONE, BitOr::bitor)
    }
}
