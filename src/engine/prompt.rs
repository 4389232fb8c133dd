//! From what the model is asked to its tokens.

use anyhow::Result;

use super::models::Models;
use crate::chat::Conversation;
use crate::support::Monitor;

/// What the model is asked.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Prompt<'a> {
    /// Text to continue. Spellings of control tokens become those tokens.
    Raw(&'a str),
    /// One message, in the model's chat template. Spellings of control tokens stay text.
    Chat { user: &'a str, system: Option<&'a str>, think: bool },
}

impl Prompt<'_> {
    pub(super) fn encode(self, models: &Models, monitor: &dyn Monitor) -> Result<Vec<u32>> {
        match self {
            Self::Raw(text) => models.tokenizer.encode_raw(text),
            Self::Chat { user, system, think } => {
                let chat = models.chat.prompt(&Conversation::of_one_turn(user, system, think))?;
                chat.notices.iter().for_each(|notice| monitor.notice(notice));
                Ok(chat.tokens)
            }
        }
    }
}
