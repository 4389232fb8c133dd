//! `hf:owner/repo:Q4_K_M`: the file of a repository that has this quantisation in its name.

use std::collections::BTreeSet;
use std::fmt;

use anyhow::{Context, Result};

use super::address::{HubGguf, Repository, is_gguf, is_plain_name, numbering};
use super::cache::Cache;
use super::client::Client;
use super::retry::Transient;
use crate::support::{Monitor, dirs, refuse};

/// What `latest` stands for, as in llama.cpp and Ollama.
const DEFAULT_TAG: &str = "Q4_K_M";
/// The names of drafts that are published beside their target start so. The best kind is first.
const DRAFT_PREFIXES: [&str; 3] = ["dflash-", "mtp-", "dspark-"];

#[derive(Clone, Debug)]
pub struct Quantisation {
    pub repository: Repository,
    tag: String,
    /// It was given as a draft, so a draft's file is preferred to the target beside it.
    pub as_draft: bool,
}

impl Quantisation {
    pub fn parse(address: &str) -> Option<Self> {
        let (repository, tag) = address.rsplit_once(':').filter(|(_, tag)| is_plain_name(tag) && !is_gguf(tag))?;
        let tag = if tag.eq_ignore_ascii_case("latest") { DEFAULT_TAG } else { tag };
        Some(Self { repository: Repository::parse(repository).ok()?, tag: tag.to_owned(), as_draft: false })
    }

    /// The cached model that it stands for, if the hub's list of files could not give a better match.
    pub fn cached(&self) -> Option<HubGguf> {
        self.best_cached().filter(|model| {
            let file = &model.files[0];
            self.is_exact(file) && (draft_rank(file).is_some() == self.as_draft || self.is_repository_of_drafts())
        })
    }

    /// The best match among the cached files, though the repository may have a better one.
    pub fn best_cached(&self) -> Option<HubGguf> {
        let cache = Cache::of(&self.repository).ok()?;
        let files = cache.files();
        let drafts_count = self.as_draft || self.is_repository_of_drafts();
        let files: Vec<_> = files.into_iter().filter(|file| drafts_count || draft_rank(file).is_none()).collect();
        self.choose(&files).ok().filter(|model| cache.find(&model.files).is_some())
    }

    /// The model that it stands for. Asks the hub for its list of files unless the cache settles it.
    pub fn resolve(&self, monitor: &dyn Monitor) -> Result<HubGguf> {
        if let Some(model) = if dirs::offline() { self.best_cached() } else { self.cached() } {
            return Ok(model);
        }
        if dirs::offline() {
            refuse!("{self} is not cached, and HF_HUB_OFFLINE forbids downloads");
        }
        match (Client::from_environment()?.files(&self.repository, monitor), self.best_cached()) {
            (Err(error), Some(model)) if error.is::<Transient>() => {
                monitor.notice(&format!("{error}; taking the cached {}", model.files[0]));
                Ok(model)
            }
            (files, _) => self.choose(&files.with_context(|| self.to_string())?),
        }
    }

    fn is_repository_of_drafts(&self) -> bool {
        self.repository.name.to_lowercase().contains("dflash")
    }

    fn choose(&self, files: &[String]) -> Result<HubGguf> {
        let is_first_part = |file: &str| numbering(file).is_none_or(|(_, number, _)| number == 1);
        // A vision projector and an importance matrix are GGUF files too, but are not models.
        let is_model =
            |file: &str| is_gguf(file) && !["mmproj", "imatrix"].iter().any(|word| stem(file).contains(word));
        let mut models: Vec<&str> =
            files.iter().map(String::as_str).filter(|file| is_model(file) && is_first_part(file)).collect();
        keep_best(&mut models, |file| match draft_rank(file) {
            Some(rank) => (!self.as_draft, rank),
            None => (self.as_draft, 0),
        });
        let mut matches: Vec<&str> = models.iter().copied().filter(|file| self.before_tag(file).is_some()).collect();
        keep_best(&mut matches, |file| !self.is_exact(file));
        let repository = &self.repository;
        match matches[..] {
            [file] => HubGguf::parse(&format!("{repository}/{file}")),
            [] if models.is_empty() => {
                refuse!("{repository} has no GGUF model. If it is a checkpoint, leave out :{}", self.tag)
            }
            [] => {
                let tags = BTreeSet::from_iter(models.iter().map(|file| last_word(file)));
                refuse!("{repository} has no {} file. It has {}", self.tag, Vec::from_iter(tags).join(", "))
            }
            _ => refuse!("{self} could mean {}. Name one as {repository}/FILE", matches.join(" or ")),
        }
    }

    /// The part of a file's name before the tag, if it has the tag as a whole word: `Q6_K` is not in `Q6_K_L`.
    fn before_tag(&self, file: &str) -> Option<String> {
        let (stem, tag) = (stem(file), self.tag.to_lowercase());
        let mut places = stem.rmatch_indices(&tag).map(|(at, _)| (&stem[..at], &stem[at + tag.len()..]));
        let is_word = |(before, after): &(&str, &str)| {
            (before.is_empty() || before.ends_with(['-', '.', '_']))
                && (after.is_empty() || after.starts_with(['-', '.']))
        };
        places.find(is_word).map(|(before, _)| before.to_owned())
    }

    /// Unsloth's `UD-Q4_K_M` is a mix of its own, so it answers to `Q4_K_M` only where there is no plain file.
    fn is_exact(&self, file: &str) -> bool {
        let ends_with_tag = stem(file).ends_with(&self.tag.to_lowercase());
        ends_with_tag && self.before_tag(file).is_some_and(|before| !before.ends_with("-ud-"))
    }
}

impl fmt::Display for Quantisation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}:{}", self.repository, self.tag)
    }
}

/// A file's name in lower case, without its folder, its part's number and `.gguf`.
fn stem(file: &str) -> String {
    let name = file.rsplit('/').next().unwrap_or(file).to_lowercase();
    numbering(&name).map_or(name.trim_end_matches(".gguf"), |(stem, ..)| stem).to_owned()
}

/// By convention, a name ends with its quantisation.
fn last_word(file: &str) -> String {
    stem(file).rsplit(['-', '.']).next().unwrap_or_default().to_uppercase()
}

pub fn draft_rank(file: &str) -> Option<usize> {
    DRAFT_PREFIXES.iter().position(|prefix| stem(file).starts_with(prefix))
}

/// Keeps the files with the lowest rank.
fn keep_best<R: Ord>(files: &mut Vec<&str>, rank: impl Fn(&str) -> R) {
    let best = files.iter().map(|file| rank(file)).min();
    files.retain(|file| Some(rank(file)) == best);
}
