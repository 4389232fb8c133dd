//! The models that have names: those of the built-in `models.toml`, and the user's own.

use std::collections::BTreeMap;
use std::io::{Error, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::address::{Repository, is_plain_name};
use super::entry::Entry;
use super::fit::TargetShape;
use super::sampling::RecommendedSampling;
use super::source::Source;
use crate::format::quoted;
use crate::support::setting::DRAFT;
use crate::support::{Refusal, dirs, plain_text};

const BUILT_IN: &str = include_str!("../../models.toml");
const FORMAT_VERSION: u32 = 1;
const MOST_BYTES: u64 = 1 << 20;
/// What `--draft` takes besides names.
pub const RESERVED: [&str; 3] = ["none", "ngram", "mtp"];

/// Whether `text` could be a name in the catalog, as opposed to a path or an address.
pub fn is_name(text: &str) -> bool {
    is_plain_name(text) && !text.to_lowercase().ends_with(".gguf")
}

pub struct Catalog(Vec<Entry>);

impl Catalog {
    /// Where the user's own entries are read from.
    pub fn user_file() -> Option<PathBuf> {
        Some(dirs::config()?.join("models.toml"))
    }

    pub fn built_in() -> Result<Self> {
        let mut catalog = Self(Vec::new());
        catalog.add(BUILT_IN, Path::new("")).context("the built-in models.toml")?;
        Ok(catalog)
    }

    pub fn load() -> Result<Self> {
        let mut catalog = Self::built_in()?;
        let is_absent = |error: Error| matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory);
        if let Some(path) = Self::user_file().filter(|path| !path.metadata().is_err_and(is_absent)) {
            let added = catalog.add(&plain_text::read(&path, MOST_BYTES)?, path.parent().unwrap_or(&path));
            added.map_err(|cause| Refusal(format!("{}: {}", path.display(), format!("{cause:#}").trim_end())))?;
        }
        Ok(catalog)
    }

    pub fn entries(&self) -> &[Entry] {
        &self.0
    }

    pub fn get(&self, name: &str) -> Option<&Entry> {
        self.0.iter().find(|entry| entry.name.eq_ignore_ascii_case(name))
    }

    /// Adds a file's entries, which replace earlier ones of the same name. Its relative paths start at `base`.
    fn add(&mut self, text: &str, base: &Path) -> Result<()> {
        // Asked on its own, because a later format may not parse as this one.
        let version = toml::from_str::<Versioned>(text)?.version.unwrap_or(FORMAT_VERSION);
        ensure!(
            version == FORMAT_VERSION,
            "its version is {version}, but this draftree reads version {FORMAT_VERSION}"
        );
        let Document { model, draft, sampling, .. } = toml::from_str(text)?;
        for (name, table) in &sampling {
            table.default.check().and(table.thinking.check()).with_context(|| format!("sampling {}", quoted(name)))?;
        }
        let mut added = Self(Vec::new());
        for (record, draft_only) in model.into_iter().map(|m| (m, false)).chain(draft.into_iter().map(|d| (d, true))) {
            let name = quoted(&record.name);
            ensure!(added.get(&record.name).is_none(), "{name} is listed twice");
            added.0.push(record.into_entry(draft_only, base, &sampling).with_context(|| format!("entry {name}"))?);
        }
        self.0.retain(|entry| added.get(&entry.name).is_none());
        self.0.append(&mut added.0);
        for entry in &self.0 {
            if let Some(partner) = entry.partner.as_ref().filter(|name| is_name(name) && self.get(name).is_none()) {
                bail!("the draft of {:?} is {partner:?}, but no entry has that name", entry.name);
            }
        }
        Ok(())
    }
}

#[derive(Deserialize)]
struct Versioned {
    version: Option<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Document {
    #[serde(rename = "version")]
    _version: Option<u32>,
    #[serde(default)]
    model: Vec<Record>,
    #[serde(default)]
    draft: Vec<Record>,
    #[serde(default)]
    sampling: BTreeMap<String, RecommendedSampling>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Record {
    name: String,
    #[serde(default)]
    note: String,
    draft: Option<String>,
    sampling: Option<String>,
    #[serde(default)]
    fits: Vec<TargetShape>,
    sources: Vec<toml::Value>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "a path, an hf: address, or a table with `file` or `import`")]
struct SourceRecord {
    file: Option<String>,
    import: Option<String>,
    bytes: Option<u64>,
}

impl Record {
    fn into_entry(
        self,
        draft_only: bool,
        base: &Path,
        tables: &BTreeMap<String, RecommendedSampling>,
    ) -> Result<Entry> {
        let Self { name, note, draft, sampling, fits, sources } = self;
        ensure!(is_name(&name), "a name has only letters, digits, `.`, `-` and `_`, and does not end in .gguf");
        ensure!(!RESERVED.contains(&&*name.to_lowercase()), "that name has a meaning of its own to {DRAFT}");
        ensure!(!sources.is_empty(), "it has no sources");
        ensure!(!draft_only || draft.is_none(), "a draft cannot have a draft");
        let partner = match draft {
            Some(draft) if !is_name(&draft) => Some(Source::parse(&draft, base)?.address()),
            name => name,
        };
        let sources = sources.into_iter().map(|value| source(value, base)).collect::<Result<_>>()?;
        let table = |name: String| {
            tables.get(&name).copied().with_context(|| format!("this file has no sampling table {}", quoted(&name)))
        };
        let sampling = sampling.map(table).transpose()?.unwrap_or_default();
        Ok(Entry { name, note, draft_only, partner, sampling, modelfile: None, fits, sources })
    }
}

fn source(value: toml::Value, base: &Path) -> Result<(Source, Option<u64>)> {
    if let Some(text) = value.as_str() {
        return Ok((Source::parse(text, base)?, None));
    }
    match value.try_into()? {
        SourceRecord { file: Some(file), import: None, bytes } => Ok((Source::parse(&file, base)?, bytes)),
        SourceRecord { file: None, import: Some(import), bytes } => {
            Ok((Source::Import(Repository::parse(&import)?), bytes))
        }
        _ => bail!("a source needs either `file` or `import`"),
    }
}
