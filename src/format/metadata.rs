//! Metadata values, and the Rust types that they can be read as.

use gguf_rs::MetadataValueType as ValueType;

use super::header::{Array, width};

/// A value as the file has it, with all widths of number made one.
#[derive(Clone, Copy)]
pub enum Stored<'a> {
    Integer(i128),
    Float(f64),
    Bool(bool),
    Text(&'a [u8]),
    Array(Items<'a>),
}

impl<'a> Stored<'a> {
    pub(super) fn scalar(value: &'a serde_json::Value) -> Self {
        let integer = value.as_i64().map(i128::from).or(value.as_u64().map(i128::from));
        match value {
            serde_json::Value::Bool(flag) => Self::Bool(*flag),
            serde_json::Value::String(text) => Self::Text(text.as_bytes()),
            // gguf-rs gives null for a float that is not finite.
            _ => integer.map_or(Self::Float(value.as_f64().unwrap_or(f64::NAN)), Self::Integer),
        }
    }

    pub(super) fn array(array: &'a Array, file: &'a [u8]) -> Self {
        Self::Array(Items { kind: &array.item, left: array.items, bytes: &file[array.bytes.clone()] })
    }

    pub(super) fn describe(self) -> String {
        match self {
            Self::Integer(number) => number.to_string(),
            Self::Float(number) => format!("{number:?}"),
            Self::Bool(flag) => flag.to_string(),
            Self::Text(text) => format!("the text {}", quoted(&String::from_utf8_lossy(text))),
            Self::Array(items) => format!("an array of {} values of type {:?}", items.left, items.kind),
        }
    }
}

/// The items of an array, read in place.
#[derive(Clone, Copy)]
pub struct Items<'a> {
    kind: &'a ValueType,
    left: usize,
    bytes: &'a [u8],
}

impl<'a> Items<'a> {
    fn take(&mut self) -> Option<Stored<'a>> {
        // A string begins with its length, in eight bytes.
        let width = width(self.kind).unwrap_or(8);
        let mut padded = [0; 8];
        padded[..width].copy_from_slice(self.bytes.split_off(..width)?);
        let bits = u64::from_le_bytes(padded);
        Some(match self.kind {
            ValueType::Uint8 | ValueType::Uint16 | ValueType::Uint32 | ValueType::Uint64 => {
                Stored::Integer(bits.into())
            }
            ValueType::Int8 | ValueType::Int16 | ValueType::Int32 | ValueType::Int64 => {
                let padding = 64 - 8 * width;
                Stored::Integer(((bits << padding) as i64 >> padding).into())
            }
            ValueType::Float32 => Stored::Float(f32::from_bits(bits as u32).into()),
            ValueType::Float64 => Stored::Float(f64::from_bits(bits)),
            ValueType::Bool => Stored::Bool(bits != 0),
            ValueType::String => Stored::Text(self.bytes.split_off(..bits as usize)?),
            ValueType::Array => return None,
        })
    }
}

/// What [`Gguf::get`](super::Gguf::get) can return: integers, `f32`, `bool`, `&str`, and a `Vec` of any of them.
pub trait FromMetadata<'a>: Sized {
    /// Completes "it should be …".
    fn expected() -> String;

    fn from_stored(value: Stored<'a>) -> Option<Self>;
}

macro_rules! integers {
    ($($integer:ty),*) => {$(
        impl FromMetadata<'_> for $integer {
            fn expected() -> String {
                format!("a whole number from {} to {}", Self::MIN, Self::MAX)
            }

            fn from_stored(value: Stored<'_>) -> Option<Self> {
                if let Stored::Integer(number) = value { number.try_into().ok() } else { None }
            }
        }
    )*};
}

integers!(i32, i64, u32, u64, usize);

impl FromMetadata<'_> for f32 {
    fn expected() -> String {
        "a number".to_owned()
    }

    fn from_stored(value: Stored<'_>) -> Option<Self> {
        match value {
            Stored::Integer(number) => Some(number as f32),
            Stored::Float(number) if !number.is_nan() => Some(number as f32),
            _ => None,
        }
    }
}

impl FromMetadata<'_> for bool {
    fn expected() -> String {
        "true or false".to_owned()
    }

    fn from_stored(value: Stored<'_>) -> Option<Self> {
        match value {
            Stored::Bool(flag) => Some(flag),
            Stored::Integer(number @ (0 | 1)) => Some(number == 1),
            _ => None,
        }
    }
}

impl<'a> FromMetadata<'a> for &'a str {
    fn expected() -> String {
        "text in UTF-8".to_owned()
    }

    fn from_stored(value: Stored<'a>) -> Option<Self> {
        if let Stored::Text(bytes) = value { str::from_utf8(bytes).ok() } else { None }
    }
}

impl<'a, T: FromMetadata<'a>> FromMetadata<'a> for Vec<T> {
    fn expected() -> String {
        format!("an array, each item {}", T::expected())
    }

    fn from_stored(value: Stored<'a>) -> Option<Self> {
        let Stored::Array(mut items) = value else { return None };
        let mut all = Vec::with_capacity(items.left);
        for _ in 0..items.left {
            all.push(T::from_stored(items.take()?)?);
        }
        Some(all)
    }
}

/// A file's string, fit for a message: in quotes, short, and with no character that a terminal would obey.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(120) {
        Some((end, _)) => format!("{:?}…", &text[..end]),
        None => format!("{text:?}"),
    }
}
