//! `hf:owner/repo[@revision][/file]`. Every part becomes a file name and a piece of a URL, so every part is checked.

use std::fmt;

use anyhow::Result;
use url::Url;

use crate::format::quoted;
use crate::support::refuse;

pub const PREFIX: &str = "hf:";
pub const DEFAULT_REVISION: &str = "main";
const MOST_PARTS: usize = 999;

/// A repository on the hub, at a branch, tag or commit.
#[derive(Clone, Debug, PartialEq)]
pub struct Repository {
    pub owner: String,
    pub name: String,
    pub revision: String,
}

impl Repository {
    pub fn parse(address: &str) -> Result<Self> {
        match split(address) {
            // A name with that ending is a file whose repository was left out.
            Some((repository, "")) if !is_gguf(&repository.name) => Ok(repository),
            _ => refuse!("{} should have the form hf:owner/repo", quoted(address)),
        }
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{PREFIX}{}/{}", self.owner, self.name)?;
        if self.revision != DEFAULT_REVISION {
            write!(formatter, "@{}", self.revision)?;
        }
        Ok(())
    }
}

/// A GGUF model in a repository.
#[derive(Clone, Debug)]
pub struct HubGguf {
    pub repository: Repository,
    /// One file, or all parts of a split model in order.
    pub files: Vec<String>,
}

impl HubGguf {
    pub fn parse(address: &str) -> Result<Self> {
        let is_file = |file: &str| is_gguf(file) && file.split('/').all(is_file_name);
        let Some((repository, file)) = split(address).filter(|(_, file)| is_file(file)) else {
            refuse!(
                "{} should have the form hf:owner/repo/file.gguf or hf:owner/repo:Q4_K_M, or hf:owner/repo for a checkpoint",
                quoted(address)
            );
        };
        let files = match numbering(file) {
            Some((stem, number, count)) if (1..=count).contains(&number) && count <= MOST_PARTS => {
                (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect()
            }
            Some(_) => refuse!("{}: parts count from 1, and there may be {MOST_PARTS} at most", quoted(address)),
            None => vec![file.to_owned()],
        };
        Ok(Self { repository, files })
    }
}

pub fn is_gguf(name: &str) -> bool {
    name.to_lowercase().ends_with(".gguf")
}

/// Whether a repository's file is one of the weights, settings and tokenizer that make up a checkpoint.
pub fn is_checkpoint_file(file: &str) -> bool {
    const SETTINGS: [&str; 6] = [
        "config.json",
        "generation_config.json",
        "model.safetensors.index.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ];
    SETTINGS.contains(&file) || file.starts_with("model") && file.ends_with(".safetensors") && !file.contains('/')
}

fn split(address: &str) -> Option<(Repository, &str)> {
    let (owner, rest) = address.strip_prefix(PREFIX)?.trim_start_matches("//").split_once('/')?;
    let (name, file) = rest.split_once('/').unwrap_or((rest, ""));
    let (name, revision) = name.split_once('@').unwrap_or((name, DEFAULT_REVISION));
    // The cache joins owner and name with two dashes, which the hub therefore forbids inside them.
    let valid = [owner, name, revision].into_iter().all(is_plain_name) && !owner.contains("--") && !name.contains("--");
    valid.then(|| (Repository { owner: owner.into(), name: name.into(), revision: revision.into() }, file))
}

/// The stem, number and count of `stem-00001-of-00003.gguf`.
pub fn numbering(file: &str) -> Option<(&str, usize, usize)> {
    let (rest, count) = file.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = rest.rsplit_once('-')?;
    let five_digits = |text: &str| text.parse().ok().filter(|value| format!("{value:05}") == text);
    Some((stem, five_digits(number)?, five_digits(count)?))
}

fn is_file_name(name: &str) -> bool {
    (1..=255).contains(&name.len()) && name != "." && name != ".." && !name.chars().any(char::is_control)
}

/// Letters, digits, dots, dashes and underscores.
pub fn is_plain_name(name: &str) -> bool {
    is_file_name(name) && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

/// The `hf:` address of the page or file that a link to the hub's web site shows.
pub fn of_web_page(link: &str) -> Option<String> {
    let url = Url::parse(link).ok().filter(|url| matches!(url.host_str(), Some("huggingface.co" | "hf.co")))?;
    let address = match &Vec::from_iter(url.path_segments()?.filter(|segment| !segment.is_empty()))[..] {
        [owner, name, "blob" | "resolve", DEFAULT_REVISION, file @ ..] => format!("{owner}/{name}/{}", file.join("/")),
        [owner, name, "blob" | "resolve", revision, file @ ..] => {
            format!("{owner}/{name}@{revision}/{}", file.join("/"))
        }
        [owner, name] | [owner, name, "tree", DEFAULT_REVISION] => format!("{owner}/{name}:Q4_K_M"),
        _ => return None,
    };
    Some(format!("{PREFIX}{address}"))
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use rand::prelude::*;

    use super::*;

    #[test]
    fn no_accepted_address_leaves_its_directory() {
        let pieces = ["a", "b", "/", "/", "/", ".", "..", "@", "-", "\0", "é", " "];
        let mut random = StdRng::seed_from_u64(1);
        let mut accepted = 0;
        for _ in 0..100_000 {
            let middle: String =
                (0..random.random_range(3..10)).map(|_| *pieces.choose(&mut random).unwrap()).collect();
            let Ok(HubGguf { repository, files }) = HubGguf::parse(&format!("hf:{middle}.gguf")) else { continue };
            accepted += 1;
            for part in [&repository.owner, &repository.name, &repository.revision, &files[0]] {
                assert!(Path::new(part).components().all(|part| matches!(part, Component::Normal(_))), "{middle:?}");
                assert!(!part.is_empty() && !part.contains('\0'), "{middle:?}");
            }
        }
        assert!(accepted > 100, "only {accepted} were accepted");
    }
}
