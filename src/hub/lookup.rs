//! What the user's word for a model stands for, and what they may have meant if it stands for nothing.

use std::path::Path;

use anyhow::Result;

use super::address::{self, HubGguf, Repository};
use super::catalog::{self, Catalog};
use super::entry::Entry;
use super::ollama::OllamaModel;
use super::quantisation::{Quantisation, draft_rank};
use super::source::{self, Source};
use crate::support::refuse;

/// Ollama writes a model on the hub as `hf.co/owner/repo:TAG`.
const HUB_HOSTS: [&str; 2] = ["hf.co/", "huggingface.co/"];
/// The Jaro-Winkler similarity from which a known name is worth offering.
const NEAR: f64 = 0.8;
const MOST_SUGGESTIONS: usize = 3;

/// Tries `models.toml`, an `hf:` address, a path and Ollama's models, in that order. Downloads nothing.
pub fn look_up(text: &str) -> Result<Entry> {
    // The catalog is read only for a name, so that a mistake in the user's file does not stand in the way of a path.
    if catalog::is_name(text)
        && let Some(entry) = Catalog::load()?.get(text)
    {
        return Ok(entry.clone());
    }
    let source = match Source::parse(text, Path::new(""))? {
        Source::Local(path) if !path.exists() => match OllamaModel::find(text) {
            Some(model) => return entry_of_ollama(text, &model),
            None => other_source(text, &path)?,
        },
        // A checkpoint's weights are nothing without the files beside them.
        Source::Local(path) if path.extension().is_some_and(|ending| ending == "safetensors") => {
            let folder = path.parent().filter(|folder| *folder != "").unwrap_or(Path::new("."));
            refuse!("{text} is a file of a safetensors checkpoint; name its folder, {}/", folder.display())
        }
        source => source,
    };
    let listed = built_in_relative(&source);
    let mut entry = Entry::unlisted(text, source);
    if let Some(listed) = listed {
        (entry.partner, entry.sampling) = (listed.partner, listed.sampling);
    }
    Ok(entry)
}

/// The built-in model that a source on the hub is, or is another quantisation of. Its draft and its sampling then apply.
/// The user's entries do not count, since their repositories may hold several models.
fn built_in_relative(source: &Source) -> Option<Entry> {
    let repository = |source: &Source| match source {
        Source::Hub(HubGguf { files, .. }) if draft_rank(&files[0]).is_some() => None,
        Source::Hub(HubGguf { repository, .. })
        | Source::Quantisation(Quantisation { repository, .. })
        | Source::Import(repository) => Some(format!("{}/{}", repository.owner, repository.name).to_lowercase()),
        Source::Local(_) | Source::Ollama(_) => None,
    };
    let (wanted, catalog) = (repository(source)?, Catalog::built_in().ok()?);
    let has_source = |is_it: &dyn Fn(&Source) -> bool| {
        catalog.entries().iter().find(|entry| !entry.draft_only && entry.sources.iter().any(|(own, _)| is_it(own)))
    };
    has_source(&|own| own.address() == source.address())
        .or_else(|| has_source(&|own| repository(own).as_ref() == Some(&wanted)))
        .cloned()
}

/// As [`look_up`], but a tag picks the draft of a repository that also holds its target.
pub fn look_up_draft(text: &str) -> Result<Entry> {
    let mut entry = look_up(text)?;
    for (source, _) in &mut entry.sources {
        if let Source::Quantisation(quantisation) = source {
            quantisation.as_draft = true;
        }
    }
    Ok(entry)
}

fn entry_of_ollama(text: &str, model: &OllamaModel) -> Result<Entry> {
    let (weights, modelfile, sampling) = model.open()?;
    let mut entry = Entry::unlisted(text, Source::Ollama(weights));
    (entry.modelfile, entry.sampling.default) = (Some(modelfile), sampling);
    Ok(entry)
}

/// The source of a word that is no file. A mistyped draft is refused here, before its target's long download.
fn other_source(text: &str, path: &Path) -> Result<Source> {
    if let Some(rest) = HUB_HOSTS.iter().find_map(|host| text.strip_prefix(host)) {
        let address = format!("{}{rest}", address::PREFIX);
        let tagged = Quantisation::parse(&address).or_else(|| Quantisation::parse(&format!("{address}:latest")));
        return tagged
            .map_or_else(|| Source::parse(&format!("https://{text}"), path), |it| Ok(Source::Quantisation(it)));
    }
    if let Some(address) = hub_form(text) {
        refuse!("{text} is not a file. If it is on Hugging Face, write {address}");
    }
    if text.contains('/') || address::is_gguf(text) {
        source::ensure_exists(path)?;
    }
    let nor_ollamas = if text.contains(':') { ", and Ollama has not downloaded it" } else { "" };
    let advice = match &nearest_names(text)?[..] {
        [] => String::new(),
        names => format!(" Did you mean {}?", names.join(" or ")),
    };
    refuse!("{text} is neither a file nor a known model{nor_ollamas}.{advice} `draftree models` lists the known ones")
}

/// How to write `text` if it looks like an address on the hub that lacks its `hf:`.
fn hub_form(text: &str) -> Option<String> {
    let address = format!("{}{text}", address::PREFIX);
    if text.split('/').next().is_some_and(|folder| Path::new(folder).exists()) {
        None
    } else if Quantisation::parse(&address).is_some() || HubGguf::parse(&address).is_ok() {
        Some(address)
    } else {
        Repository::parse(&address)
            .ok()
            .map(|_| format!("{address}:Q4_K_M for a GGUF file, or {address} for a checkpoint"))
    }
}

fn nearest_names(text: &str) -> Result<Vec<String>> {
    let simplified = |name: &str| name.to_lowercase().replace([':', '_', ' '], "-");
    let (catalog, wanted) = (Catalog::load()?, simplified(text));
    let listed = catalog.entries().iter().map(|entry| entry.name.clone());
    let names = listed.chain(OllamaModel::all().into_iter().map(|model| model.name));
    let mut near: Vec<_> = names.map(|name| (strsim::jaro_winkler(&wanted, &simplified(&name)), name)).collect();
    near.sort_by(|left, right| right.0.total_cmp(&left.0));
    // A name that differs only in its punctuation needs no rivals.
    let least = if near.first().is_some_and(|best| best.0 == 1.0) { 1.0 } else { NEAR };
    Ok(near.into_iter().filter(|(score, _)| *score >= least).take(MOST_SUGGESTIONS).map(|(_, name)| name).collect())
}
