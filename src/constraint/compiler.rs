//! Turns schemas and grammars into parsers for one model's tokens.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use anyhow::Result;
use llguidance::api::TopLevelGrammar;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::TokEnv;
use llguidance::{ParserFactory, TokenParser};
use serde_json::Value;

use super::schema::{explain, json_rule};
use super::vocabulary::Vocabulary;
use crate::support::{Refusal, refuse};
use crate::text::Tokenizer;

/// The form that an answer must have, compiled for one model. It can serve any number of requests.
#[derive(Clone)]
pub struct Constraint {
    /// At the start of the answer. It is only ever copied.
    parser: Arc<Mutex<TokenParser>>,
    pub(super) vocabulary: Arc<Vocabulary>,
}

impl Constraint {
    /// A parser that shares no cache with any other, so that one request cannot use up another's limits.
    pub(super) fn parser(&self) -> TokenParser {
        self.parser.lock().unwrap_or_else(PoisonError::into_inner).deep_clone()
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Constraint").finish_non_exhaustive()
    }
}

pub struct GrammarCompiler {
    tokenizer: Arc<Tokenizer>,
    /// The rows of the model's logits, which may be more than the tokenizer has tokens.
    logits: usize,
    /// Built at first use, since that takes a noticeable time for a large vocabulary.
    factory: OnceLock<Result<Factory, String>>,
}

impl GrammarCompiler {
    pub fn new(tokenizer: Arc<Tokenizer>, logits: usize) -> Self {
        Self { tokenizer, logits, factory: OnceLock::new() }
    }

    pub fn json_schema(&self, schema: &Value) -> Result<Constraint> {
        self.factory()?.json_schema(schema)
    }

    /// A grammar in llguidance's dialect of Lark. [`json_rule`] gives the rules for any JSON in it.
    pub fn lark(&self, grammar: &str) -> Result<Constraint> {
        self.factory()?.lark(grammar)
    }

    /// A constraint's masks only make sense for the vocabulary that it was compiled for.
    pub fn check(&self, constraint: &Constraint) -> Result<()> {
        match self.factory.get() {
            Some(Ok(factory)) if Arc::ptr_eq(&factory.vocabulary, &constraint.vocabulary) => Ok(()),
            _ => refuse!("the request's constraint was compiled by another engine"),
        }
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

pub(super) struct Factory {
    vocabulary: Arc<Vocabulary>,
    parsers: ParserFactory,
}

impl Factory {
    pub fn new(vocabulary: Vocabulary) -> Result<Self> {
        let vocabulary = Arc::new(vocabulary);
        let mut parsers = ParserFactory::new_simple(&(Arc::clone(&vocabulary) as TokEnv))?;
        parsers.quiet().limits_mut().verbose_errors = false;
        Ok(Self { vocabulary, parsers })
    }

    pub fn json_schema(&self, schema: &Value) -> Result<Constraint> {
        // Models put a blank line after their reasoning, and SentencePiece models begin with a space.
        self.lark(&format!("start: /[ \\n]{{1,2}}/? answer\nanswer: {}\n", json_rule(schema)?))
    }

    pub fn lark(&self, grammar: &str) -> Result<Constraint> {
        let compile = || {
            let mut parser = self.parsers.create_parser(TopLevelGrammar::from_lark(grammar.to_owned()))?;
            parser.start_without_prompt();
            // A grammar that allows nothing, or is too complex to start, is refused before the prompt is read.
            parser.deep_clone().compute_mask()?;
            Ok(parser)
        };
        let parser = catch_unwind(AssertUnwindSafe(compile)).map_err(|cause| explain(&cause))?;
        Ok(Constraint { parser: Arc::new(Mutex::new(parser)), vocabulary: Arc::clone(&self.vocabulary) })
    }
}
