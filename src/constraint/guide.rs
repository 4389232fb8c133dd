//! Walks one llguidance parser over a tree of guesses, forwards by consuming tokens and backwards by rolling them back.

use std::panic::AssertUnwindSafe;

use anyhow::Result;
use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;

use super::Constraint;
use super::reasoning::Phase;
use crate::backend::Masks;
use crate::support::RequestFailure;
use crate::tree::Tree;

/// The grammar's state after the committed text and a run of guesses. It is valid until the next token is committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GrammarState(usize);

impl GrammarState {
    /// The state after the committed text alone.
    pub const ROOT: Self = Self(0);
}

#[derive(Clone, Copy)]
struct Node {
    parent: usize,
    depth: usize,
    token: u32,
    phase: Phase,
    /// Whether the parser is given the token. It sees neither reasoning nor stop tokens.
    is_parsed: bool,
    /// Equal for the nodes that lie inside one lexeme, such as a string. Known once the parser has been here.
    lexeme: Option<u64>,
    /// The only token that may follow, if that has been asked.
    forced: Option<Option<u32>>,
}

pub struct Guide {
    constraint: Constraint,
    parser: TokenParser,
    /// The committed tokens that the parser has consumed, from which it can be built again.
    parsed: Vec<u32>,
    nodes: Vec<Node>,
    /// The node that the parser is at.
    cursor: usize,
    lexemes: u64,
    /// The lexeme of the mask that the parser has cached.
    cached_lexeme: Option<u64>,
}

impl Guide {
    pub fn new(constraint: &Constraint, prompt: &[u32]) -> Self {
        let phase = constraint.vocabulary.phase_after(prompt);
        let root = Node { parent: 0, depth: 0, token: 0, phase, is_parsed: false, lexeme: Some(0), forced: None };
        Self {
            constraint: constraint.clone(),
            parser: constraint.parser(),
            parsed: Vec::new(),
            nodes: vec![root],
            cursor: 0,
            lexemes: 0,
            cached_lexeme: None,
        }
    }

    /// Commits a token that the root's mask allowed.
    pub fn push(&mut self, token: u32) -> Result<()> {
        let GrammarState(node) = self.after(GrammarState::ROOT, token);
        self.visit(node, |_| Ok(()))?;
        let root = Node { parent: 0, depth: 0, ..self.nodes[node] };
        self.parsed.extend(root.is_parsed.then_some(token));
        self.nodes.clear();
        self.nodes.push(root);
        self.cursor = 0;
        Ok(())
    }

    /// The state after one more token.
    pub fn after(&mut self, GrammarState(parent): GrammarState, token: u32) -> GrammarState {
        let is_it = |&node: &usize| (self.nodes[node].parent, self.nodes[node].token) == (parent, token);
        GrammarState((parent + 1..self.nodes.len()).find(is_it).unwrap_or_else(|| {
            let (vocabulary, above) = (&self.constraint.vocabulary, self.nodes[parent]);
            let (phase, is_parsed) = match above.phase {
                Phase::Reasoning(matched) => {
                    (Phase::after_reasoning(matched, vocabulary.text(token)).unwrap_or(Phase::Answer), false)
                }
                Phase::Undecided if vocabulary.opening == Some(token) => (Phase::Reasoning(0), false),
                Phase::Undecided | Phase::Answer => (Phase::Answer, !vocabulary.is_stop(token)),
            };
            let depth = above.depth + 1;
            self.nodes.push(Node { parent, depth, token, phase, is_parsed, lexeme: None, forced: None });
            self.nodes.len() - 1
        }))
    }

    /// The only token that may come next, where the grammar forces text.
    pub fn forced(&mut self, GrammarState(node): GrammarState) -> Option<u32> {
        if self.nodes[node].phase == Phase::Answer && self.nodes[node].forced.is_none() {
            let forced = self.visit(node, |guide| Ok(guide.parser.compute_ff_tokens().first().copied()));
            self.nodes[node].forced = Some(forced.unwrap_or_default());
        }
        self.nodes[node].forced.flatten()
    }

    /// Whether a guess can be right. This is far cheaper than a mask.
    pub fn allows(&mut self, state: GrammarState, token: u32) -> bool {
        if let Some(forced) = self.forced(state) {
            return token == forced;
        }
        let vocabulary = &self.constraint.vocabulary;
        match self.nodes[state.0].phase {
            Phase::Reasoning(matched) => vocabulary.allows_in_reasoning(matched, token),
            Phase::Undecided if vocabulary.opening == Some(token) => true,
            _ if vocabulary.text(token).is_empty() && !vocabulary.is_stop(token) => false,
            _ => self.visit(state.0, |guide| guide.parser.validate_token(token)).unwrap_or(false),
        }
    }

    /// A mask for each node of a tree, and the nodes for which the grammar failed, whose masks mean nothing.
    pub fn masks(&mut self, tree: &Tree) -> (Masks, Vec<(usize, anyhow::Error)>) {
        let mut states = vec![GrammarState::ROOT];
        for (node, &token) in tree.tokens().iter().enumerate().skip(1) {
            states.push(self.after(states[tree.parent(node).unwrap_or(0)], token));
        }
        // The parser remembers one mask. Inside a string that one serves every node, if they come one after the other.
        let mut order: Vec<usize> = (0..tree.size()).collect();
        order.sort_by_cached_key(|&row| self.visit(states[row].0, |guide| Ok(guide.nodes[guide.cursor].lexeme)).ok());

        let (mut masks, mut failures) = (Masks { words: Vec::new(), starts: vec![0; tree.size()] }, Vec::new());
        for row in order {
            masks.starts[row] = self.add_mask(states[row].0, &mut masks).unwrap_or_else(|cause| {
                failures.push((row, cause));
                let vocabulary = &self.constraint.vocabulary;
                masks.add(vocabulary.words(vocabulary.reasoning_mask(0)))
            });
        }
        (masks, failures)
    }

    fn add_mask(&mut self, node: usize, masks: &mut Masks) -> Result<u32> {
        if let Phase::Reasoning(matched) = self.nodes[node].phase {
            let vocabulary = &self.constraint.vocabulary;
            return Ok(masks.add(vocabulary.words(vocabulary.reasoning_mask(matched))));
        }
        let mut mask = self.visit(node, |guide| {
            // llguidance knows its cached mask by the number of lexemes so far, which two branches can have in common.
            let lexeme = guide.nodes[node].lexeme;
            if std::mem::replace(&mut guide.cached_lexeme, lexeme) != lexeme {
                guide.parser.invalidate_bias_cache();
            }
            guide.parser.compute_mask()
        })?;
        let vocabulary = &self.constraint.vocabulary;
        if let Some(opening) = vocabulary.opening.filter(|_| self.nodes[node].phase == Phase::Undecided) {
            mask.allow_token(opening);
        }
        Ok(masks.add(vocabulary.words(&mask)))
    }

    /// Does some work with the parser at a node. An error leaves a parser useless, and may be due to limits that other
    /// branches used up, so a new parser gets a second try. One more then serves the rest of the tree.
    fn visit<T>(&mut self, node: usize, work: impl Fn(&mut Self) -> Result<T>) -> Result<T> {
        let mut attempt = || {
            let outcome = catch_unwind(AssertUnwindSafe(|| self.move_to(node).and_then(|()| work(self))));
            outcome.or_else(|cause| self.rebuild().and(Err(cause)))
        };
        attempt().or_else(|_| attempt()).map_err(|cause| {
            let cause = cause.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            RequestFailure(format!("the grammar cannot go on from this text: {cause}")).into()
        })
    }

    fn rebuild(&mut self) -> Result<()> {
        (self.parser, self.cursor, self.cached_lexeme) = (self.constraint.parser(), 0, None);
        catch_unwind(AssertUnwindSafe(|| {
            self.parsed.iter().try_for_each(|&token| self.parser.consume_token(token).map(drop))
        }))
    }

    fn move_to(&mut self, target: usize) -> Result<()> {
        let (mut ancestor, mut descent, mut undone) = (target, Vec::new(), 0);
        while self.cursor != ancestor {
            if self.nodes[self.cursor].depth > self.nodes[ancestor].depth {
                undone += usize::from(self.nodes[self.cursor].is_parsed);
                self.cursor = self.nodes[self.cursor].parent;
            } else {
                descent.push(ancestor);
                ancestor = self.nodes[ancestor].parent;
            }
        }
        self.parser.rollback(undone)?;
        descent.into_iter().rev().try_for_each(|child| self.descend(child))
    }

    fn descend(&mut self, child: usize) -> Result<()> {
        let Node { token, is_parsed, lexeme, .. } = self.nodes[child];
        // The parser adds a row where a lexeme ends. For forced text it has done so in advance.
        let rows = |parser: &TokenParser| parser.parser_stats().rows + parser.parser_stats().cached_rows;
        let (rows_before, was_forced) = (rows(&self.parser), !self.parser.parser.currently_forced_bytes().is_empty());
        if is_parsed {
            self.parser.consume_token(token)?;
        }
        if lexeme.is_none() {
            self.lexemes += 1;
            let is_new = was_forced || rows(&self.parser) != rows_before;
            self.nodes[child].lexeme = if is_new { Some(self.lexemes) } else { self.nodes[self.cursor].lexeme };
        }
        self.cursor = child;
        Ok(())
    }
}
