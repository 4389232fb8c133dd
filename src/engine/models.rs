//! The target, its tokenizer and its draft, as their files describe them.

use std::sync::Arc;

use anyhow::Result;

use super::setup::Setup;
use crate::chat::Chat;
use crate::constraint::GrammarCompiler;
use crate::draft::Draft;
use crate::format::Gguf;
use crate::hub::{self, LocatedPair, SamplingSettings};
use crate::model::{Model, Source, is_target_architecture};
use crate::support::setting::{CTX, DRAFT, KV_TYPE, MODEL};
use crate::support::{Monitor, refuse};
use crate::text::Tokenizer;

pub struct Models {
    pub target: Model,
    pub tokenizer: Arc<Tokenizer>,
    pub chat: Arc<Chat>,
    pub grammars: Arc<GrammarCompiler>,
    pub draft: Option<Draft>,
    /// The sampling settings in the target's file, or what is wrong with them.
    pub sampling: Result<SamplingSettings, String>,
}

impl Models {
    pub fn read(files: &LocatedPair, setup: &Setup, monitor: &dyn Monitor) -> Result<Self> {
        let target_file = Gguf::open(&files.model)?;
        let draft_file = files.draft.as_deref().map(Gguf::open).transpose()?;
        [&target_file].into_iter().chain(&draft_file).try_for_each(hub::refuse_adapter)?;
        refuse_draft_as_target(&target_file, draft_file.as_ref())?;
        let target = Model::read(&Source::new(&target_file, &[]))?;
        target.notice.iter().for_each(|notice| monitor.notice(notice));
        let overrides = &setup.draft_set;
        let draft = match (&draft_file, setup.draft.as_deref()) {
            (Some(file), _) => Some(Draft::read(file, overrides, (&target, &target_file), monitor)?),
            _ if setup.is_plain() => None,
            (None, Some("ngram")) => Some(Draft::Ngram),
            (None, Some(_)) => Some(Draft::own_head(&target, &target_file, overrides)?),
            (None, None) => {
                hub::fitting_drafts(&setup.model, &target).iter().for_each(|notice| monitor.notice(notice));
                Some(Draft::built_in(&target, &target_file, overrides, monitor)?)
            }
        };
        if matches!(&draft, Some(Draft::Model(model)) if model.pass_bytes() > target.pass_bytes()) {
            monitor.notice("the draft is larger than the target, so it can only slow it down: are they swapped?");
        }
        let tokenizer = Arc::new(Tokenizer::from_gguf(&target_file, monitor)?);
        let chat = Chat::new(&target_file, tokenizer.clone(), setup.chat_template.as_deref())?;
        let chat = Arc::new(chat.with_preset(hub::look_up(&setup.model)?.modelfile.unwrap_or_default().preset));
        let grammars = Arc::new(GrammarCompiler::new(Arc::clone(&tokenizer), target.vocabulary()));
        let sampling = SamplingSettings::from_gguf(&target_file).map_err(|cause| format!("{cause:#}"));
        let models = Self { tokenizer, chat, grammars, target, draft, sampling };
        let kv_type = setup.cache_type;
        if let Some(size) = models.head_unfit_for_blocks().filter(|_| kv_type.is_quantized()) {
            refuse!("{KV_TYPE} {kv_type} needs heads whose size is a multiple of 32, but these are of {size}");
        }
        Ok(models)
    }

    /// Refuses a prompt that leaves no room for a new token in `context`, or that the model cannot take.
    pub fn check_prompt(&self, prompt: &[u32], context: usize) -> Result<()> {
        let (length, target) = (prompt.len(), &self.target);
        if length == 0 {
            refuse!("the prompt has no tokens");
        }
        if length >= context {
            let advice =
                if length < target.context_limit { &format!("raise {CTX}") } else { "it is too long for this model" };
            refuse!(
                "the prompt has {length} tokens, which leaves no room for more in a context of {context}: {advice}"
            );
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= target.vocabulary()) {
            refuse!("the prompt holds token {token}, but the model's embedding has {} rows", target.vocabulary());
        }
        Ok(())
    }

    pub fn draft_has_weights(&self) -> bool {
        self.draft.as_ref().is_some_and(Draft::has_weights)
    }

    /// The size of a head that is not whole blocks, if either model has one.
    pub fn head_unfit_for_blocks(&self) -> Option<usize> {
        let mut sizes = self.draft.iter().filter_map(Draft::head_size).chain([self.target.rotation.head_size]);
        sizes.find(|size| !size.is_multiple_of(32))
    }
}

fn refuse_draft_as_target(target: &Gguf, draft: Option<&Gguf>) -> Result<()> {
    if !Draft::is_only_a_draft(target) {
        return Ok(());
    }
    let advice = match draft.filter(|draft| is_target_architecture(draft.architecture())) {
        Some(draft) => {
            format!("and {} is a {} model: swap {MODEL} and {DRAFT}", draft.path().display(), draft.architecture())
        }
        None => format!("which cannot run by itself: give it as {DRAFT}, and its target as {MODEL}"),
    };
    refuse!("{} is a {} draft, {advice}", target.path().display(), target.architecture())
}
