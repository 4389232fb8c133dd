//! A target and its draft, opened and checked, with their devices. No weight has been read yet.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::placement::Placement;
use super::{DeviceName, Setup};
use crate::backend::KvType;
use crate::chat::{Chat, Conversation};
use crate::decode::Budget;
use crate::draft::Draft;
use crate::format::Gguf;
use crate::hub::{LocatedPair, is_built_in_draft, locate, locate_pair};
use crate::model::{Model, Source, is_target_architecture};
use crate::support::{Monitor, refuse};
use crate::text::Tokenizer;

/// A bad header is refused within this time, and so before a GPU is opened for nothing.
const HEAD_START: Duration = Duration::from_millis(20);

/// What the model is asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Text to continue. Spellings of control tokens become those tokens.
    Raw(&'a str),
    /// One message, in the model's chat template. Spellings of control tokens stay text.
    Chat { user: &'a str, system: Option<&'a str>, think: bool },
}

pub struct Models {
    pub target: Model,
    pub tokenizer: Arc<Tokenizer>,
    pub chat: Arc<Chat>,
    pub draft: Option<Draft>,
}

pub struct Pair {
    pub setup: Setup,
    pub files: LocatedPair,
    pub models: Models,
    pub placement: Placement,
    pub monitor: Arc<dyn Monitor>,
    /// Opening and planning, downloads excluded.
    pub open_time: Duration,
}

impl Pair {
    pub fn open(setup: &Setup, monitor: Arc<dyn Monitor>) -> Result<Self> {
        setup.check()?;
        Placement::check(setup)?;
        let mut files = locate_files(setup, &*monitor)?;
        let began = Instant::now();
        // Opening a GPU takes half a second, in which a large vocabulary can be read.
        let (models, placement) = thread::scope(|scope| {
            let (sender, receiver) = mpsc::channel();
            let (files, listener) = (&files, &*monitor);
            scope.spawn(move || sender.send(Models::read(files, setup, listener)).ok());
            // Whether the draft needs the device that was named for it may depend on the target's file.
            let patience = if setup.draft_device == DeviceName::Auto { HEAD_START } else { Duration::MAX };
            let early = receiver.recv_timeout(patience).ok().transpose()?;
            let placement = Placement::open(setup, early.as_ref().is_none_or(Models::draft_has_weights), &monitor);
            anyhow::Ok((early.map_or_else(|| receiver.recv()?, Ok)?, placement?))
        })?;
        files.draft_name = files.draft_name.or(models.draft.as_ref().map(|draft| draft.kind().to_owned()));
        report_idle_settings(setup, &models, &*monitor);
        Ok(Self { setup: setup.clone(), files, models, placement, monitor, open_time: began.elapsed() })
    }

    pub fn encode(&self, prompt: Prompt<'_>) -> Result<Vec<u32>> {
        match prompt {
            Prompt::Raw(text) => self.models.tokenizer.encode_raw(text),
            Prompt::Chat { user, system, think } => {
                let chat = self.models.chat.prompt(&Conversation::of_one_turn(user, system, think))?;
                chat.notices.iter().for_each(|notice| self.monitor.notice(notice));
                Ok(chat.tokens)
            }
        }
    }

    /// Refuses a prompt that leaves no room for a new token in `context`, or that the model cannot take.
    pub fn check_prompt(&self, prompt: &[u32], context: usize) -> Result<()> {
        let (length, target) = (prompt.len(), &self.models.target);
        if length == 0 {
            refuse!("the prompt has no tokens");
        }
        if length >= context {
            let advice = if length < target.context_limit { "raise --ctx" } else { "it is too long for this model" };
            refuse!(
                "the prompt has {length} tokens, which leaves no room for more in a context of {context}: {advice}"
            );
        }
        if let Some(token) = prompt.iter().find(|&&token| token as usize >= target.vocabulary()) {
            refuse!("the prompt holds token {token}, but the model's embedding has {} rows", target.vocabulary());
        }
        Ok(())
    }
}

fn locate_files(setup: &Setup, monitor: &dyn Monitor) -> Result<LocatedPair> {
    if setup.is_plain() || setup.draft.as_deref().is_some_and(is_built_in_draft) {
        return Ok(LocatedPair { model: locate(&setup.model, monitor)?, draft: None, draft_name: None });
    }
    locate_pair(&setup.model, setup.draft.as_deref(), monitor)
}

/// Says so if a setting about the draft will have no effect.
fn report_idle_settings(setup: &Setup, models: &Models, monitor: &dyn Monitor) {
    if models.draft_has_weights() || setup.scripted {
        return;
    }
    if setup.is_plain() && setup.draft.is_some() && !setup.declines_draft() {
        monitor.notice("--budget 0 is plain decoding: the draft is not loaded");
    }
    let idle = [
        ("--budget", setup.is_plain() && matches!(setup.budget, Budget::Nodes(1..))),
        ("--draft-set", !setup.draft_set.is_empty()),
        ("--draft-device", setup.draft_device != DeviceName::Auto),
    ];
    let when = if setup.is_plain() { "without a draft" } else { "on n-gram lookup" };
    for (flag, _) in idle.iter().filter(|(_, given)| *given) {
        monitor.notice(&format!("{flag} has no effect {when}"));
    }
}

impl Models {
    fn read(files: &LocatedPair, setup: &Setup, monitor: &dyn Monitor) -> Result<Self> {
        let target_file = Gguf::open(&files.model)?;
        let draft_file = files.draft.as_deref().map(Gguf::open).transpose()?;
        refuse_draft_as_target(&target_file, draft_file.as_ref())?;
        let target = Model::read(&Source::new(&target_file, &[]))?;
        let overrides = &setup.draft_set;
        let draft = match (&draft_file, setup.draft.as_deref()) {
            (Some(file), _) => Some(Draft::read(file, overrides, (&target, &target_file), monitor)?),
            _ if setup.is_plain() => None,
            (None, Some("ngram")) => Some(Draft::Ngram),
            (None, Some(_)) => Some(Draft::own_head(&target, &target_file, overrides)?),
            (None, None) => Some(Draft::built_in(&target, &target_file, overrides, monitor)?),
        };
        if matches!(&draft, Some(Draft::Model(model)) if model.pass_bytes() > target.pass_bytes()) {
            monitor.notice("the draft is larger than the target, so it can only slow it down: are they swapped?");
        }
        let tokenizer = Arc::new(Tokenizer::from_gguf(&target_file, monitor)?);
        let chat = Arc::new(Chat::new(&target_file, tokenizer.clone(), setup.chat_template.as_deref())?);
        let models = Self { tokenizer, chat, target, draft };
        if let Some(size) = models.head_unfit_for_q8_0().filter(|_| setup.kv_type == KvType::Q8_0) {
            refuse!("--kv-type q8_0 needs heads whose size is a multiple of 32, but these are of {size}");
        }
        Ok(models)
    }

    pub fn draft_has_weights(&self) -> bool {
        self.draft.as_ref().is_some_and(Draft::has_weights)
    }

    /// The size of a head that is not whole blocks, if either model has one.
    pub fn head_unfit_for_q8_0(&self) -> Option<usize> {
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
            format!("and {} is a {} model: swap --model and --draft", draft.path().display(), draft.architecture())
        }
        None => "which cannot run by itself: give it as --draft, and its target as --model".to_owned(),
    };
    refuse!("{} is a {} draft, {advice}", target.path().display(), target.architecture())
}
