//! Why a prompt could not resume where its caller may have hoped.

use std::fmt;

/// Why more of a prompt was not taken from the cache. A prompt that goes on from a checkpoint of its own conversation
/// has no such reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Miss {
    /// The engine has no cache memory.
    Off,
    /// No cached conversation starts as this prompt does.
    New,
    /// The prompt parts from a cached conversation after so many tokens, and there is no checkpoint just before that.
    Forked { shared: usize },
    /// A new turn has made the chat template drop the reasoning of the tool loop before it, so that loop has changed.
    DroppedReasoning,
    /// Only a short prompt that starts as this one does is cached, and a card reads longer ones with other arithmetic.
    Outgrown,
    /// A checkpoint after so many tokens was dropped to keep within the limit.
    Evicted { tokens: usize },
    /// The log-probabilities of the prompt were asked for, so all of it had to run.
    PromptLogprobs,
}

impl fmt::Display for Miss {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Off => write!(formatter, "the cache is off"),
            Self::New => write!(formatter, "a new conversation"),
            Self::Forked { shared } => write!(formatter, "differs from a cached conversation after {shared} tokens"),
            Self::DroppedReasoning => write!(
                formatter,
                "the template has dropped the reasoning of the last tool loop; Qwen3.6 and later keep it if \
                 chat_template_kwargs sets preserve_thinking"
            ),
            Self::Outgrown => {
                write!(formatter, "the prompt is no longer short, so it is read once more from its start")
            }
            Self::Evicted { tokens } => write!(formatter, "{tokens} tokens were dropped for lack of cache memory"),
            Self::PromptLogprobs => write!(formatter, "the prompt's log-probabilities need all of it"),
        }
    }
}
