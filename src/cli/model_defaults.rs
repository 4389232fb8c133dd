//! What a model brings for the settings that neither a request nor a flag gives: its entry first, and then its file.

use anyhow::Result;

use crate::engine::Pair;
use crate::hub::{self, Entry, Modelfile, RecommendedSampling};

pub struct ModelDefaults {
    pub sampling: RecommendedSampling,
    /// Whether they are the parameters of one of Ollama's models, which its user has set, and not a card's advice.
    pub are_users_own: bool,
    /// Only a Modelfile gives these three.
    pub seed: Option<u64>,
    pub max_tokens: Option<usize>,
    pub context: Option<usize>,
}

impl ModelDefaults {
    pub fn of(pair: &Pair) -> Result<Self> {
        let Entry { sampling: listed, modelfile, .. } = hub::look_up(&pair.setup.model)?;
        let stored = pair.models.sampling.clone().unwrap_or_else(|cause| {
            pair.monitor.notice(&format!("the sampling settings in the model's file are ignored: {cause}"));
            Default::default()
        });
        let sampling = RecommendedSampling { default: listed.default.or(stored), ..listed };
        let (are_users_own, Modelfile { seed, max_tokens, context, .. }) =
            (modelfile.is_some(), modelfile.unwrap_or_default());
        let context = context.map(|context| context.min(pair.models.target.context_limit));
        Ok(Self { sampling, are_users_own, seed, max_tokens, context })
    }
}
