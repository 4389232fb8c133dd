//! A GGUF file seen as one model: keys within their limits, and tensors of the right shape.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashSet};
use std::fmt::Display;
use std::ops::RangeInclusive;

use anyhow::{Error, Result};

use super::weights::{Linear, RmsNorm};
use crate::backend::WIDTH_UNIT;
use crate::format::{FromMetadata, Gguf, Tensor, quoted};
use crate::support::setting::DRAFT_SET;
use crate::support::{Refusal, refuse};

pub const MAX_LAYERS: usize = 1024;
/// Of the residual stream, and of the feed-forward block. Far above any published model's.
const MAX_WIDTH: usize = 1 << 18;

/// A value that a file can hold and `--draft-set` can replace.
pub trait Setting: for<'a> FromMetadata<'a> {
    fn parse(text: &str) -> Option<Self>;
}

macro_rules! scalar_settings {
    ($($scalar:ty),*) => {$(
        impl Setting for $scalar {
            fn parse(text: &str) -> Option<Self> {
                text.trim().parse().ok()
            }
        }
    )*};
}

scalar_settings!(usize, f32);

impl Setting for bool {
    fn parse(text: &str) -> Option<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "true" | "1" => Some(true),
            "false" | "0" => Some(false),
            _ => None,
        }
    }
}

impl<T: Setting> Setting for Vec<T> {
    fn parse(text: &str) -> Option<Self> {
        text.trim().trim_matches(['[', ']']).split(',').map(T::parse).collect()
    }
}

/// Remembers what was asked for, so that a tensor or an override that nothing reads is refused and not ignored.
pub struct Source<'a> {
    pub file: &'a Gguf,
    overrides: &'a [(String, String)],
    /// What may come before a key. The first is the architecture.
    prefixes: Vec<String>,
    keys_read: RefCell<BTreeSet<String>>,
    tensors_read: RefCell<HashSet<String>>,
}

impl<'a> Source<'a> {
    pub fn new(file: &'a Gguf, overrides: &'a [(String, String)]) -> Self {
        let prefixes = vec![file.architecture().to_owned()];
        Self { file, overrides, prefixes, keys_read: RefCell::default(), tensors_read: RefCell::default() }
    }

    /// Looks for keys under these prefixes too.
    pub fn with_prefixes(mut self, prefixes: impl IntoIterator<Item = String>) -> Self {
        self.prefixes.extend(prefixes);
        self
    }

    pub fn refusal(&self, cause: impl Display) -> Error {
        Refusal(format!("{}: {cause}", self.file.path().display())).into()
    }

    /// Keys are named here without their prefix.
    fn full_key(&self, key: &str) -> String {
        let under = |prefix: &String| format!("{prefix}.{key}");
        self.prefixes.iter().map(under).find(|full| self.file.has_key(full)).unwrap_or_else(|| under(&self.prefixes[0]))
    }

    fn is_name_of(&self, name: &str, key: &str) -> bool {
        name == key || self.prefixes.iter().any(|prefix| name == format!("{prefix}.{key}"))
    }

    fn overridden(&self, key: &str) -> Option<&'a str> {
        self.keys_read.borrow_mut().insert(key.to_owned());
        self.overrides.iter().rfind(|(name, _)| self.is_name_of(name, key)).map(|(_, value)| value.as_str())
    }

    pub fn is_overridden(&self, key: &str) -> bool {
        self.overridden(key).is_some()
    }

    pub fn get<T: Setting>(&self, key: &str) -> Result<Option<T>> {
        let Some(text) = self.overridden(key) else { return self.file.get(&self.full_key(key)) };
        let Some(value) = T::parse(text) else { refuse!("{DRAFT_SET} {key}={text}: it should be {}", T::expected()) };
        Ok(Some(value))
    }

    pub fn require<T: Setting>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.refusal(format_args!("key {} is missing", self.full_key(key))))
    }

    pub fn text(&self, key: &str) -> Result<Option<&'a str>> {
        self.overridden(key).map_or_else(|| self.file.get(&self.full_key(key)), |text| Ok(Some(text)))
    }

    fn within(&self, key: &str, value: usize, range: RangeInclusive<usize>) -> Result<usize> {
        if !range.contains(&value) {
            let (key, least, most) = (self.full_key(key), range.start(), range.end());
            return Err(self.refusal(format_args!("{key} is {value}, but only {least} to {most} can be run")));
        }
        Ok(value)
    }

    /// A whole number, which must be present unless it has a default.
    pub fn count(&self, key: &str, default: Option<usize>, range: RangeInclusive<usize>) -> Result<usize> {
        let value = match default {
            Some(default) => self.get(key)?.unwrap_or(default),
            None => self.require(key)?,
        };
        self.within(key, value, range)
    }

    /// Like [`count`](Self::count), for a key that may hold one value per layer.
    pub fn count_at(&self, key: &str, layer: usize, default: Option<usize>, most: usize) -> Result<usize> {
        if self.overridden(key).is_some() || !self.file.is_array(&self.full_key(key)) {
            return self.count(key, default, 1..=most);
        }
        let value = self.item(key, layer)?.unwrap_or_default();
        self.within(key, value, 1..=most)
    }

    /// One layer's item of an array, if the file has the array.
    pub fn item<T: Setting + Copy>(&self, key: &str, layer: usize) -> Result<Option<T>> {
        let Some(items) = self.get::<Vec<T>>(key)? else { return Ok(None) };
        let short = || self.refusal(format_args!("{} has no value for layer {layer}", self.full_key(key)));
        items.get(layer).copied().map(Some).ok_or_else(short)
    }

    pub fn width(&self, key: &str, layer: usize) -> Result<usize> {
        self.whole_units(key, self.count_at(key, layer, None, MAX_WIDTH)?)
    }

    pub fn whole_units(&self, key: &str, width: usize) -> Result<usize> {
        if !width.is_multiple_of(WIDTH_UNIT) {
            let key = self.full_key(key);
            return Err(self.refusal(format_args!("{key} is {width}, but it must be a multiple of {WIDTH_UNIT}")));
        }
        Ok(width)
    }

    pub fn positive(&self, key: &str, default: Option<f32>) -> Result<f32> {
        let value = match default {
            Some(default) => self.get(key)?.unwrap_or(default),
            None => self.require(key)?,
        };
        if !(value.is_finite() && value > 0.0) {
            return Err(self.refusal(format_args!("{} is {value}, but it must be above zero", self.full_key(key))));
        }
        Ok(value)
    }

    pub fn has(&self, name: &str) -> bool {
        self.file.tensor(name).is_some()
    }

    /// The one of a tensor's two names that the file has, or else the first.
    pub fn spelling<'n>(&self, names: &[&'n str; 2]) -> &'n str {
        names.iter().find(|name| self.has(name)).unwrap_or(&names[0])
    }

    pub fn tensor(&self, name: &str) -> Result<Tensor> {
        self.tensors_read.borrow_mut().insert(name.to_owned());
        self.file.tensor(name).ok_or_else(|| self.refusal(format_args!("tensor {name} is missing")))
    }

    pub fn matrix(&self, name: &str, columns: usize, rows: usize) -> Result<Tensor> {
        let tensor = self.tensor(name)?;
        if (tensor.columns, tensor.rows) != (columns, rows) {
            return Err(self.refusal(format_args!(
                "tensor {name} is {} x {}, but the header's sizes make it {columns} x {rows}",
                tensor.columns, tensor.rows
            )));
        }
        Ok(tensor)
    }

    pub fn vector(&self, name: &str, length: usize) -> Result<Vec<f32>> {
        Ok(self.matrix(name, length, 1)?.to_f32())
    }

    /// The weights of an RMS norm, from `stem.weight`.
    pub fn rms_norm(&self, stem: &str, length: usize) -> Result<RmsNorm> {
        let epsilon = self.positive("attention.layer_norm_rms_epsilon", None)?;
        Ok(RmsNorm { weight: self.vector(&format!("{stem}.weight"), length)?, epsilon })
    }

    /// Stacks `stem.weight` of each part, which is a stem and its rows, with any `stem.bias`.
    pub fn linear(&self, inputs: usize, parts: &[(impl AsRef<str>, usize)]) -> Result<Linear> {
        let biased = parts.iter().any(|(stem, _)| self.has(&format!("{}.bias", stem.as_ref())));
        let mut linear = Linear { parts: Vec::new(), bias: biased.then(Vec::new) };
        for (stem, rows) in parts {
            linear.parts.push(self.matrix(&format!("{}.weight", stem.as_ref()), inputs, *rows)?);
            if let Some(bias) = &mut linear.bias {
                let name = format!("{}.bias", stem.as_ref());
                bias.extend(if self.has(&name) { self.vector(&name, *rows)? } else { vec![0.0; *rows] });
            }
        }
        Ok(linear)
    }

    /// The keys under the architecture's prefix that nothing has asked for, with and without the prefix.
    pub fn unread_keys(&self) -> Vec<(&'a str, &'a str)> {
        let (prefix, read) = (format!("{}.", self.prefixes[0]), self.keys_read.borrow());
        let own = self.file.keys().filter_map(|full| Some((full, full.strip_prefix(&prefix)?)));
        own.filter(|(_, key)| !read.contains(*key)).collect()
    }

    /// Refuses whatever was not read, but for the tensors that `is_spare` allows.
    pub fn finish(&self, is_spare: impl Fn(&str) -> bool) -> Result<()> {
        let (keys, tensors) = (self.keys_read.borrow(), self.tensors_read.borrow());
        if let Some(name) = self.file.tensor_names().find(|name| !tensors.contains(*name) && !is_spare(name)) {
            let architecture = self.file.architecture();
            return Err(self.refusal(format_args!("unknown tensor {} in a {architecture} model", quoted(name))));
        }
        for (name, _) in self.overrides {
            if !keys.iter().any(|key| self.is_name_of(name, key)) {
                let known: Vec<&str> = keys.iter().map(String::as_str).collect();
                refuse!("{DRAFT_SET} {name}: this draft reads no such key. It reads {}", known.join(", "));
            }
        }
        Ok(())
    }
}
