//! Turns a query into work for the engine: tokens, a grammar, and settled sampling. It never needs the engine itself.

use std::sync::Arc;

use super::call_grammar;
use super::error::{ApiError, Overflow, Result};
use super::journal::Journal;
use super::query::{Input, Query, RawPrompt};
use crate::chat::{Chat, ChatPrompt, Conversation, Tool};
use crate::constraint::GrammarCompiler;
use crate::decode::{Budget, Request};
use crate::engine::Engine;
use crate::format::quoted;
use crate::hub::{RecommendedSampling, SamplingSettings};
use crate::text::Tokenizer;

const MAX_TOOLS: usize = 1024;
const MAX_TOOL_NAME_BYTES: usize = 256;

/// What a request gets where it says nothing.
pub struct Defaults {
    /// For the budget, the limits of new tokens and of reasoning, and the schema.
    pub request: Request,
    /// From the flags, and so before the model's own.
    pub sampling: SamplingSettings,
    pub recommended: RecommendedSampling,
    pub seed: Option<u64>,
    /// A conversation with no messages, for the effort and the template's variables.
    pub template: Conversation,
}

pub struct Work {
    pub prompts: Vec<Prompt>,
    /// For the first choice of each prompt. Later choices take the next seeds.
    pub request: Request,
    pub choices: usize,
    /// The tools whose calls are looked for.
    pub tools: Vec<Tool>,
    pub single_call: bool,
    pub logprobs: Option<usize>,
    /// Only the prompt is wanted, for its log-probabilities.
    pub prompt_only: bool,
}

pub enum Prompt {
    Chat(ChatPrompt),
    Raw { tokens: Vec<u32>, echo: Option<String> },
}

impl Prompt {
    pub fn tokens(&self) -> &[u32] {
        match self {
            Self::Chat(prompt) => &prompt.tokens,
            Self::Raw { tokens, .. } => tokens,
        }
    }
}

pub struct Preparer {
    chat: Arc<Chat>,
    grammars: Arc<GrammarCompiler>,
    defaults: Defaults,
    pub context: usize,
    vocabulary: usize,
    /// The largest tree that the engine has room for.
    most_nodes: usize,
    /// The most bytes that one token spells.
    longest_token: usize,
}

impl Preparer {
    pub fn new(engine: &Engine, defaults: Defaults) -> Self {
        let models = engine.models();
        models.grammars.warm_up();
        let vocabulary = models.target.vocabulary();
        let lengths = (0..vocabulary as u32).map(|token| models.tokenizer.spelling(token).len());
        Self {
            chat: Arc::clone(&models.chat),
            grammars: Arc::clone(&models.grammars),
            defaults,
            context: engine.context(),
            vocabulary,
            most_nodes: engine.pair().shape(engine.setup().budget, false).budget,
            longest_token: lengths.fold(1, usize::max),
        }
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        self.chat.tokenizer()
    }

    pub fn count_tokens(&self, query: Query) -> Result<usize> {
        let Input::Conversation(mut conversation) = query.input else { unreachable!("messages are a conversation") };
        check_tools(&conversation.tools)?;
        Ok(self.chat_prompt(&mut conversation)?.tokens.len())
    }

    pub fn prepare(&self, query: Query, journal: &Journal) -> Result<Work> {
        query.ignored.iter().for_each(|what| journal.notice_once(&format!("a request has {what}, which is ignored")));
        let (prompts, tools) = match query.input {
            Input::Conversation(mut conversation) => {
                check_tools(&conversation.tools)?;
                self.check_length(text_bytes(&conversation))?;
                let prompt = self.chat_prompt(&mut conversation)?;
                prompt.notices.iter().for_each(|notice| journal.notice_once(notice));
                (vec![Prompt::Chat(prompt)], conversation.tools)
            }
            Input::Raw(prompts) => {
                let prompts = prompts.into_iter().map(|prompt| self.raw_prompt(prompt, query.echo));
                (prompts.collect::<Result<_>>()?, Vec::new())
            }
        };
        prompts.iter().try_for_each(|prompt| self.check_tokens(prompt.tokens()))?;
        self.check_known("stop_token_ids", &query.stop_tokens)?;

        let chat = if let [Prompt::Chat(prompt)] = &prompts[..] { Some(prompt) } else { None };
        let thinks = chat.is_some_and(|prompt| prompt.thinks);
        let settings = query.sampling.or(self.defaults.sampling).or(self.defaults.recommended.when(thinks));
        let constraint = call_grammar::constraint(&self.grammars, chat, &query.tool_use, query.schema.as_ref())?;
        if constraint.as_ref().is_some_and(|constraint| constraint.is_loosened) {
            journal.notice_once(
                "the schema of a tool that is not strict cannot be enforced, so its arguments need only be well formed",
            );
        }
        let budget = query.speculation.budget;
        if budget.is_some_and(|nodes| usize::from(nodes) > self.most_nodes) {
            return Err(ApiError::in_field("draftree.budget", format_args!("may be {} at most", self.most_nodes)));
        }
        let request = Request {
            budget: budget.map(Budget::Nodes).or(self.defaults.request.budget),
            chain: self.defaults.request.chain && budget != Some(0),
            traces_steps: query.speculation.steps,
            max_tokens: query.max_tokens.unwrap_or(self.defaults.request.max_tokens).clamp(1, self.context),
            min_tokens: query.min_tokens,
            think_budget: query.think_budget.or(self.defaults.request.think_budget),
            sampling: settings.sampling(query.seed.or(self.defaults.seed)),
            penalties: settings.penalties(),
            constraint: constraint.or_else(|| self.defaults.request.constraint.clone()),
            stop: query.stop,
            stop_tokens: query.stop_tokens,
            ignore_eos: query.ignore_eos,
            logprobs: query.logprobs.map_or(0, |top| top.max(1)),
            prompt_logprobs: query.echo && query.logprobs.is_some(),
            ..self.defaults.request.clone()
        };
        let request = chat.map(|prompt| prompt.request(&request)).unwrap_or(request);
        request.check()?;
        Ok(Work {
            prompts,
            request,
            choices: query.choices,
            tools: query.tool_use.callable(&tools).into_iter().cloned().collect(),
            single_call: query.tool_use.single_call,
            logprobs: query.logprobs,
            prompt_only: query.max_tokens == Some(0),
        })
    }

    fn chat_prompt(&self, conversation: &mut Conversation) -> Result<ChatPrompt> {
        conversation.inherit(&self.defaults.template);
        Ok(self.chat.prompt(conversation)?)
    }

    fn raw_prompt(&self, prompt: RawPrompt, echo: bool) -> Result<Prompt> {
        Ok(match prompt {
            RawPrompt::Text(text) => {
                self.check_length(text.len())?;
                Prompt::Raw { tokens: self.tokenizer().encode_raw(&text)?, echo: echo.then_some(text) }
            }
            RawPrompt::Tokens(tokens) => {
                self.check_tokens(&tokens)?;
                let bytes = || Vec::from_iter(tokens.iter().flat_map(|&id| self.tokenizer().token_bytes(id)).copied());
                Prompt::Raw { echo: echo.then(|| String::from_utf8_lossy(&bytes()).into_owned()), tokens }
            }
        })
    }

    /// Refuses a text that cannot fit however it is encoded, since encoding a large one takes seconds.
    fn check_length(&self, bytes: usize) -> Result<()> {
        let (tokens, context) = (bytes / self.longest_token, self.context);
        if tokens > context { Err(ApiError::overflow(Overflow { tokens, lower_bound: true, context })) } else { Ok(()) }
    }

    fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        if tokens.is_empty() {
            return Err(ApiError::invalid("the prompt has no tokens"));
        }
        if tokens.len() >= self.context {
            return Err(ApiError::overflow(Overflow {
                tokens: tokens.len(),
                lower_bound: false,
                context: self.context,
            }));
        }
        self.check_known("prompt", tokens)
    }

    fn check_known(&self, field: &str, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary) {
            Some(token) => Err(ApiError::in_field(field, format_args!("holds token {token}, which the model lacks"))),
            None => Ok(()),
        }
    }
}

fn text_bytes(conversation: &Conversation) -> usize {
    let texts = conversation.messages.iter().map(|message| message.content.trim().len());
    let calls = conversation.messages.iter().flat_map(|message| &message.tool_calls).map(|call| call.arguments.len());
    let tools = conversation.tools.iter().map(|tool| serde_json::to_vec(tool).map_or(0, |json| json.len()));
    texts.chain(calls).chain(tools).sum()
}

/// The model writes a name bare inside a tag, where it must not be able to end that tag.
pub fn check_tools(tools: &[Tool]) -> Result<()> {
    if tools.len() > MAX_TOOLS {
        return Err(ApiError::in_field("tools", format_args!("has more than the limit of {MAX_TOOLS} tools")));
    }
    let is_plain = |name: &str| {
        (1..=MAX_TOOL_NAME_BYTES).contains(&name.len()) && !name.contains(|c: char| c.is_control() || "<>".contains(c))
    };
    match tools.iter().find(|tool| !is_plain(tool.name())) {
        Some(tool) => {
            let rule = format!("a name has 1 to {MAX_TOOL_NAME_BYTES} bytes, and no line break or angle bracket");
            Err(ApiError::in_field("tools", format_args!("has one called {}, but {rule}", quoted(tool.name()))))
        }
        None => Ok(()),
    }
}
