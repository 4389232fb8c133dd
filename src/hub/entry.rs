//! A model with all the sources that it can be had from.

use std::path::PathBuf;

use anyhow::Result;

use super::fit::TargetShape;
use super::modelfile::Modelfile;
use super::sampling::RecommendedSampling;
use super::source::{Download, Source};
use crate::support::{Interrupted, Monitor, Refusal};

/// Q8_0 takes 34 bytes for what a checkpoint holds in 64.
const IMPORT_RATIO: f64 = 34.0 / 64.0;

#[derive(Clone, Debug)]
pub struct Entry {
    pub name: String,
    pub note: String,
    /// It borrows a target's embedding and output matrix, and so cannot run alone.
    pub draft_only: bool,
    /// The name or address of its draft.
    pub partner: Option<String>,
    pub sampling: RecommendedSampling,
    /// Only one of Ollama's models has this.
    pub modelfile: Option<Modelfile>,
    /// The targets that it can draft for.
    pub(super) fits: Vec<TargetShape>,
    /// In order of preference, each with the size of its download if that is known. Never empty.
    pub(super) sources: Vec<(Source, Option<u64>)>,
}

/// What there is of a model on this machine, and what is still to come.
#[derive(Default)]
pub struct Presence {
    pub ready: bool,
    /// The size of the file that would be loaded, if that is known.
    pub bytes: Option<u64>,
    /// The size of what the preferred source would download, if that is known.
    pub download_bytes: Option<u64>,
}

impl Entry {
    /// A model that was given by its path or address.
    pub(super) fn unlisted(name: &str, source: Source) -> Self {
        Self {
            name: name.to_owned(),
            note: String::new(),
            draft_only: false,
            partner: None,
            sampling: RecommendedSampling::default(),
            modelfile: None,
            fits: Vec::new(),
            sources: vec![(source, None)],
        }
    }

    pub fn cached_files(&self) -> Vec<PathBuf> {
        self.sources.iter().flat_map(|(source, _)| source.cached_files()).collect()
    }

    pub fn presence(&self) -> Presence {
        if let Some(files) = self.ready() {
            let bytes =
                files.iter().map(|file| Some(file.metadata().ok().filter(|about| about.is_file())?.len())).sum();
            return Presence { ready: true, bytes, download_bytes: Some(0) };
        }
        let (source, listed) = &self.sources[0];
        let ratio = if matches!(source, Source::Import(_)) { IMPORT_RATIO } else { 1.0 };
        let download_bytes = if source.is_downloaded() { Some(0) } else { *listed };
        Presence { ready: false, bytes: listed.map(|bytes| (bytes as f64 * ratio) as u64), download_bytes }
    }

    fn ready(&self) -> Option<Vec<PathBuf>> {
        self.sources.iter().find_map(|(source, _)| source.ready())
    }

    /// The file of the first source that is ready, or else of the first that can be had.
    pub fn obtain(&self, monitor: &dyn Monitor) -> Result<PathBuf> {
        if let Some(mut files) = self.ready() {
            return Ok(files.swap_remove(0));
        }
        for [(source, _), (next, _)] in self.sources.array_windows() {
            match source.obtain(monitor) {
                // A bad connection is no reason to abandon half a download and begin another.
                Err(error) if error.is::<Refusal>() || next.is_downloaded() && !error.is::<Interrupted>() => {
                    monitor.notice(&format!("{error:#}"));
                    monitor.notice(&format!("taking {} from {next} instead", self.name));
                }
                outcome => return outcome,
            }
        }
        self.sources.last().expect("an entry has a source").0.obtain(monitor)
    }

    /// What [`obtain`](Self::obtain) would download, if anything.
    pub fn download(&self, monitor: &dyn Monitor) -> Result<Option<Download>> {
        let mut outcome = Ok(None);
        for (source, listed) in self.sources.iter().filter(|_| self.ready().is_none()) {
            outcome = match source.download(monitor) {
                Err(error) if error.is::<Refusal>() => Err(error),
                Err(error) if !error.is::<Interrupted>() => {
                    monitor.notice(&format!("{error:#}"));
                    return Ok(Some(Download { source: source.address(), bytes: *listed }));
                }
                settled => return settled,
            };
        }
        outcome
    }

    /// As [`obtain`](Self::obtain), but first checks what is cached, and replaces it if it is damaged.
    pub fn verify_and_obtain(&self, monitor: &dyn Monitor) -> Result<PathBuf> {
        for (source, _) in &self.sources {
            source.discard_damaged(monitor)?;
            if source.ready().is_some() {
                break;
            }
        }
        self.obtain(monitor)
    }
}
