//! Turns schemas and tools into parsers for one model's tokens, and keeps the latest ones.

use std::collections::VecDeque;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::{fmt, thread};

use anyhow::{Context, Result};
use llguidance::api::{ParserLimits, TopLevelGrammar};
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::TokEnv;
use llguidance::{ParserFactory, TokenParser};
use serde::Serialize;
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::grammar::{Calls, Otherwise, json_grammar};
use super::vocabulary::Vocabulary;
use crate::chat::{CallFormat, ChatPrompt};
use crate::format::quoted;
use crate::support::{Refusal, refuse};
use crate::text::Tokenizer;

/// The work that one parser may spend on its lexer, in llguidance's fuel: about a second.
pub(super) const PARSER_FUEL: u64 = 10_000_000;
/// How many compiled grammars are kept, and how large their texts may be together.
const KEPT_GRAMMARS: usize = 16;
const KEPT_BYTES: usize = 2 << 20;
/// Compiling recurses once for each level of a schema. This is several times what the deepest one takes.
const STACK_BYTES: usize = 16 << 20;

/// The form that an answer must have, compiled for one model. It can serve any number of requests.
#[derive(Clone)]
pub struct Constraint {
    /// At the start of its grammar. It is only ever copied.
    parser: Arc<Mutex<TokenParser>>,
    pub(super) vocabulary: Arc<Vocabulary>,
    /// The answer is free text until a call in this format begins.
    pub(super) waits_for: Option<CallFormat>,
    /// The part of the answer that the prompt ends with.
    pub(super) begun: Arc<str>,
    /// Whether the arguments of a tool that is not strict need only be well formed.
    pub(crate) is_loosened: bool,
}

impl Constraint {
    /// A parser that shares no cache with any other, so that one request cannot use up another's limits.
    pub(super) fn parser(&self) -> TokenParser {
        self.parser.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()
    }

    /// The same for an answer that the prompt has begun.
    pub(crate) fn going_on_from(&self, begun: &str) -> Self {
        Self { begun: begun.into(), ..self.clone() }
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Constraint").finish_non_exhaustive()
    }
}

struct Kept {
    /// The digest of all that it was written from.
    key: [u8; 32],
    bytes: usize,
    constraint: Constraint,
}

pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    /// The rows of the model's logits, which may be more than the tokenizer has tokens.
    logits: usize,
    /// Built at first use, since that takes a noticeable time for a large vocabulary.
    factory: OnceLock<Result<Factory, String>>,
    /// An agent sends the same tools with every request. The one that was used last comes first.
    kept: Mutex<VecDeque<Kept>>,
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>, logits: usize) -> Self {
        Self { tokenizer, logits, factory: OnceLock::new(), kept: Mutex::default() }
    }

    /// Does now what the first grammar would have to wait for. A failure is told to whoever asks for one.
    pub fn warm_up(&self) {
        self.factory().ok();
    }

    pub fn json_schema(&self, schema: &Value) -> Result<Constraint> {
        self.kept_or(schema, |factory| factory.json_schema(schema))
    }

    pub fn calls(&self, calls: &Calls<'_>) -> Result<Constraint> {
        let key = (calls.format as u8, &calls.tools, calls.single_call, calls.otherwise);
        self.kept_or(&key, |factory| factory.calls(calls))
    }

    /// The grammar for a conversation from a file, if one of its tools is strict. The model is free to call none.
    pub fn strict_tools(&self, prompt: &ChatPrompt) -> Result<Option<Constraint>> {
        let tools = Vec::from_iter(prompt.tools.iter().map(|tool| (tool, tool.is_strict())));
        let is_needed = tools.iter().any(|&(_, is_strict)| is_strict);
        let calls = Calls { format: prompt.call_format, tools, single_call: false, otherwise: Otherwise::Text };
        is_needed.then(|| Ok(self.calls(&calls)?.going_on_from(&prompt.begun))).transpose()
    }

    /// A constraint's masks only make sense for the vocabulary that it was compiled for.
    pub fn check(&self, constraint: &Constraint) -> Result<()> {
        match self.factory.get() {
            Some(Ok(factory)) if Arc::ptr_eq(&factory.vocabulary, &constraint.vocabulary) => Ok(()),
            _ => refuse!("the request's constraint was compiled by another engine"),
        }
    }

    fn kept_or(
        &self,
        source: &impl Serialize,
        compile: impl FnOnce(&Factory) -> Result<(Constraint, usize)> + Send,
    ) -> Result<Constraint> {
        let key: [u8; 32] = Sha256::digest(serde_json::to_vec(source)?).into();
        let lock = || self.kept.lock().unwrap_or_else(PoisonError::into_inner);
        let mut kept = lock();
        if let Some(place) = kept.iter().position(|kept| kept.key == key) {
            kept.make_contiguous()[..=place].rotate_right(1);
            return Ok(kept[0].constraint.clone());
        }
        drop(kept);
        let factory = self.factory()?;
        let (constraint, bytes) = on_large_stack(|| compile(factory))?;
        let (mut kept, mut total) = (lock(), 0);
        kept.truncate(KEPT_GRAMMARS - 1);
        kept.retain(|older| {
            total += older.bytes;
            total + bytes <= KEPT_BYTES
        });
        kept.push_front(Kept { key, bytes, constraint: constraint.clone() });
        Ok(constraint)
    }

    fn factory(&self) -> Result<&Factory> {
        let built = self.factory.get_or_init(|| self.build().map_err(|cause| format!("{cause:#}")));
        built.as_ref().map_err(|cause| Refusal(cause.clone()).into())
    }

    fn build(&self) -> Result<Factory> {
        let (tokenizer, tokens) = (Arc::clone(&self.tokenizer), 0..self.logits as u32);
        let texts = tokens.clone().map(|token| tokenizer.token_bytes(token).to_vec()).collect();
        let stops: Vec<u32> = tokens.filter(|&token| tokenizer.is_stop(token)).collect();
        Factory::new(Vocabulary::new(texts, &stops, Box::new(move |text| tokenizer.encode_text(text)))?)
    }
}

pub fn parse_schema(text: &str) -> Result<Value> {
    serde_json::from_str(text).map_err(|cause| Refusal(format!("the JSON schema is not JSON: {cause}")).into())
}

/// Refuses what can be told without a model.
pub fn check_schema(schema: &Value) -> Result<()> {
    on_large_stack(|| json_grammar(schema).map(drop))
}

fn on_large_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    thread::scope(|scope| {
        let thread =
            thread::Builder::new().name("grammar".to_owned()).stack_size(STACK_BYTES).spawn_scoped(scope, work);
        thread
            .context("cannot start a thread to compile a grammar")?
            .join()
            .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}

/// Its methods give a constraint with the size of its grammar.
pub(super) struct Factory {
    vocabulary: Arc<Vocabulary>,
    parsers: ParserFactory,
}

impl Factory {
    pub fn new(vocabulary: Vocabulary) -> Result<Self> {
        let vocabulary = Arc::new(vocabulary);
        let mut parsers = ParserFactory::new_simple(&(Arc::clone(&vocabulary) as TokEnv))?;
        // The limits of the grammars' writer keep rows far below these, so no text of a model can run into them.
        *parsers.quiet().limits_mut() = ParserLimits {
            max_items_in_row: 100_000,
            step_max_items: 20_000_000,
            initial_lexer_fuel: PARSER_FUEL,
            step_lexer_fuel: PARSER_FUEL,
            precompute_large_lexemes: false,
            verbose_errors: false,
            ..ParserLimits::default()
        };
        Ok(Self { vocabulary, parsers })
    }

    pub fn json_schema(&self, schema: &Value) -> Result<(Constraint, usize)> {
        self.compile(json_grammar(schema)?, None, false)
    }

    /// Tools that are not strict must not make a request fail, so they give way if all together are too much.
    pub fn calls(&self, calls: &Calls<'_>) -> Result<(Constraint, usize)> {
        let waits_for = (calls.otherwise == Otherwise::Text).then_some(calls.format);
        let compile = |only_strict| {
            let (grammar, is_loosened) = calls.grammar(only_strict)?;
            self.compile(grammar, waits_for, is_loosened)
        };
        compile(false).or_else(|cause| {
            if calls.tools.iter().all(|&(_, is_strict)| is_strict) { Err(cause) } else { compile(true) }
        })
    }

    fn compile(
        &self,
        grammar: String,
        waits_for: Option<CallFormat>,
        is_loosened: bool,
    ) -> Result<(Constraint, usize)> {
        let bytes = grammar.len();
        let compile = || {
            let mut parser = self.parsers.create_parser(TopLevelGrammar::from_lark(grammar))?;
            parser.start_without_prompt();
            // A grammar that allows nothing, or is too complex to start, is refused before the prompt is read.
            parser.deep_clone().compute_mask()?;
            Ok(parser)
        };
        let parser = catch_unwind(AssertUnwindSafe(compile)).map_err(|cause| {
            let cause = quoted(cause.to_string().lines().next().unwrap_or_default());
            Refusal(format!("the schemas cannot be enforced, as their grammar does not compile: {cause}"))
        })?;
        let (parser, vocabulary) = (Arc::new(Mutex::new(parser)), Arc::clone(&self.vocabulary));
        Ok((Constraint { parser, vocabulary, waits_for, begun: "".into(), is_loosened }, bytes))
    }
}
