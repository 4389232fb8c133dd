//! What a model brings for the settings that neither a request nor a flag gives: its entry first, and then its file.

use anyhow::Result;

use crate::engine::Pair;
use crate::hub::{self, Entry, RecommendedSampling};

pub struct ModelDefaults {
    pub sampling: RecommendedSampling,
    /// Whether they are the parameters of one of Ollama's models, which its user has set, and not a card's advice.
    pub are_users_own: bool,
}

impl ModelDefaults {
    pub fn of(pair: &Pair) -> Result<Self> {
        let Entry { sampling: listed, modelfile, .. } = hub::look_up(&pair.setup.model)?;
        let stored = pair.models.sampling.clone().unwrap_or_else(|cause| {
            pair.monitor.notice(&format!("the sampling settings in the model's file are ignored: {cause}"));
            Default::default()
        });
        let sampling = RecommendedSampling { default: listed.default.or(stored), ..listed };
        Ok(Self { sampling, are_users_own: modelfile.is_some() })
    }
}
