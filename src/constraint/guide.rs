//! Walks one llguidance parser over a tree of guesses, forwards by consuming tokens and backwards by rolling them back.

use std::panic::AssertUnwindSafe;

use anyhow::{Result, ensure};
use llguidance::TokenParser;
use llguidance::panic_utils::catch_unwind;
use llguidance::toktrie::SimpleVob;

use super::Constraint;
use super::compiler::PARSER_FUEL;
use super::place::{Move, Place};
use crate::backend::Masks;
use crate::chat::Prose;
use crate::support::{Refusal, refuse};
use crate::tree::Tree;

/// The grammar's state after the committed text and a run of guesses. It is valid until the next token is committed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GrammarState(usize);

impl GrammarState {
    /// The state after the committed text alone.
    pub const ROOT: Self = Self(0);
}

struct Node {
    parent: usize,
    depth: usize,
    token: u32,
    place: Place,
    /// What the parser is given for the token. It sees neither free text nor stop tokens.
    parsed: Vec<u32>,
    /// Equal for the nodes that lie inside one lexeme, such as a string. Known once the parser has been here.
    lexeme: Option<u64>,
    /// The only token that may follow, if that has been asked.
    forced: Option<Option<u32>>,
}

pub struct Guide {
    constraint: Constraint,
    /// Made when it is first needed, which in an answer with no call is never. With it, the fuel that it may reach.
    parser: Option<(TokenParser, usize)>,
    /// What the parser is given for the committed text, from which it can be built again.
    parsed: Vec<u32>,
    nodes: Vec<Node>,
    /// The node that the parser is at.
    cursor: usize,
    lexemes: u64,
    /// The lexeme of the mask that the parser has cached.
    cached_lexeme: Option<u64>,
}

impl Constraint {
    /// Refuses a begun answer that no text could complete.
    pub(crate) fn check_begun(&self) -> Result<()> {
        if !self.begun.is_empty() && Guide::new(self, &[]).mask(0).is_err() {
            refuse!("the last message cannot be continued: it already breaks the schema or the form of a call");
        }
        Ok(())
    }
}

impl Guide {
    pub fn new(constraint: &Constraint, prompt: &[u32]) -> Self {
        let (place, begun) = constraint.place_after(prompt);
        let root = Node { parent: 0, depth: 0, token: 0, place, parsed: Vec::new(), lexeme: Some(0), forced: None };
        Self {
            constraint: constraint.clone(),
            parser: None,
            parsed: constraint.vocabulary.spell(&begun),
            nodes: vec![root],
            cursor: 0,
            lexemes: 0,
            cached_lexeme: None,
        }
    }

    /// Commits a token that the root's mask allowed.
    pub fn push(&mut self, token: u32) -> Result<()> {
        let GrammarState(node) = self.after(GrammarState::ROOT, token);
        if self.nodes[node].place == Place::Grammar || self.parser.is_some() {
            self.visit(node, |_, _| Ok(()))?;
        }
        let mut root = Node { parent: 0, depth: 0, ..self.nodes.swap_remove(node) };
        root.lexeme.get_or_insert(0);
        self.parsed.append(&mut root.parsed);
        (self.nodes, self.cursor) = (vec![root], 0);
        Ok(())
    }

    /// The state after one more token.
    pub fn after(&mut self, GrammarState(parent): GrammarState, token: u32) -> GrammarState {
        let is_it = |&node: &usize| (self.nodes[node].parent, self.nodes[node].token) == (parent, token);
        GrammarState((parent + 1..self.nodes.len()).find(is_it).unwrap_or_else(|| {
            let (vocabulary, above) = (&self.constraint.vocabulary, &self.nodes[parent]);
            let (place, parsed) = match above.place {
                Place::Reasoning(_) | Place::Text(..) => {
                    let Move { place, opening, .. } = self.constraint.advance(above.place, vocabulary.text(token));
                    (place, vocabulary.spell(&opening))
                }
                Place::Undecided if vocabulary.opening == Some(token) => {
                    (Place::Reasoning(Prose::default()), Vec::new())
                }
                _ => (Place::Grammar, Vec::from_iter((!vocabulary.is_stop(token)).then_some(token))),
            };
            let depth = above.depth + 1;
            self.nodes.push(Node { parent, depth, token, place, parsed, lexeme: None, forced: None });
            self.nodes.len() - 1
        }))
    }

    /// The only token that may come next, where the grammar forces text.
    pub fn forced(&mut self, GrammarState(node): GrammarState) -> Option<u32> {
        if self.nodes[node].place == Place::Grammar && self.nodes[node].forced.is_none() {
            let forced = self.visit(node, |_, parser| Ok(parser.compute_ff_tokens().first().copied()));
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
        match self.nodes[state.0].place {
            // Reasoning is free, except that it must be closed before the model may stop.
            Place::Reasoning(_) if vocabulary.is_stop(token) => false,
            Place::Undecided if vocabulary.opening == Some(token) => true,
            _ if vocabulary.text(token).is_empty() && !vocabulary.is_stop(token) => false,
            Place::Reasoning(_) | Place::Text(..) => self.allows_in_free_text(state.0, token).unwrap_or(false),
            _ => self.visit(state.0, |_, parser| parser.validate_token(token)).unwrap_or(false),
        }
    }

    fn allows_in_free_text(&mut self, node: usize, token: u32) -> Result<bool> {
        let vocabulary = &self.constraint.vocabulary;
        let Move { opening, is_allowed, .. } = self.constraint.advance(self.nodes[node].place, vocabulary.text(token));
        let opening = vocabulary.spell(&opening);
        let fits = |_: &mut Self, parser: &mut TokenParser| Ok(parser.validate_tokens_raw(&opening)? == opening.len());
        Ok(is_allowed && (opening.is_empty() || self.visit(node, fits)?))
    }

    /// A mask for each node of a tree, and the nodes for which the grammar failed, whose masks mean nothing.
    pub fn masks(&mut self, tree: &Tree) -> (Masks, Vec<(usize, anyhow::Error)>) {
        let mut states = vec![GrammarState::ROOT];
        for (node, &token) in tree.tokens().iter().enumerate().skip(1) {
            states.push(self.after(states[tree.parent(node).unwrap_or(0)], token));
        }
        // The parser remembers one mask. Inside a string that one serves every node, if they come one after the other.
        let mut order: Vec<usize> = (0..tree.size()).collect();
        order.sort_by_cached_key(|&row| {
            let GrammarState(node) = states[row];
            let is_parsed = self.nodes[node].place == Place::Grammar;
            is_parsed.then(|| self.visit(node, |guide, _| Ok(guide.nodes[node].lexeme)).ok())
        });

        let (mut masks, mut failures) = (Masks { words: Vec::new(), starts: vec![0; tree.size()] }, Vec::new());
        for row in order {
            let mask = self.mask(states[row].0).unwrap_or_else(|cause| {
                failures.push((row, cause));
                self.constraint.vocabulary.printing.clone()
            });
            masks.starts[row] = masks.add(self.constraint.vocabulary.words(&mask));
        }
        (masks, failures)
    }

    fn mask(&mut self, node: usize) -> Result<SimpleVob> {
        let (place, vocabulary) = (self.nodes[node].place, self.constraint.vocabulary.clone());
        if let Place::Reasoning(prose) | Place::Text(prose, _) = &place {
            let mut mask = vocabulary.printing.clone();
            for &token in vocabulary.completing_markers(prose) {
                mask.set(token as usize, self.allows_in_free_text(node, token)?);
            }
            vocabulary.stops().iter().for_each(|&stop| mask.set(stop as usize, matches!(place, Place::Text(..))));
            return Ok(mask);
        }
        let mut mask = self.visit(node, |guide, parser| {
            // llguidance knows its cached mask by the number of lexemes so far, which two branches can have in common.
            let lexeme = guide.nodes[node].lexeme;
            if std::mem::replace(&mut guide.cached_lexeme, lexeme) != lexeme {
                parser.invalidate_bias_cache();
            }
            parser.compute_mask()
        })?;
        if let Some(opening) = vocabulary.opening.filter(|_| place == Place::Undecided) {
            mask.allow_token(opening);
        }
        Ok(mask)
    }

    /// Does some work with the parser at a node.
    ///
    /// Whether that fails must not depend on what else the parser has seen, or a draft would change the outcome. So fuel
    /// is counted over a parser's whole life, which never comes to less than a new one needs for the same work. When it
    /// runs out a new parser gets a try, and only that one's failure counts.
    fn visit<T>(&mut self, node: usize, work: impl Fn(&mut Self, &mut TokenParser) -> Result<T>) -> Result<T> {
        let was_used = self.parser.is_some();
        let mut attempt = || {
            catch_unwind(AssertUnwindSafe(|| {
                let (mut parser, limit) = self.parser.take().map_or_else(|| self.new_parser(), Ok)?;
                self.move_to(node, &mut parser)?;
                let outcome = work(self, &mut parser)?;
                let lexer = parser.parser.lexer_stats();
                ensure!(lexer.total_fuel_spent <= limit && !lexer.error, "a pattern takes too long to follow");
                self.parser = Some((parser, limit));
                Ok(outcome)
            }))
        };
        attempt().or_else(|cause| if was_used { attempt() } else { Err(cause) }).map_err(|cause| {
            let cause = cause.to_string();
            let cause = cause.lines().next().unwrap_or_default();
            Refusal(format!("the schema cannot be enforced after the text so far: {cause}")).into()
        })
    }

    fn new_parser(&mut self) -> Result<(TokenParser, usize)> {
        let mut parser = self.constraint.parser();
        let limit = parser.parser.lexer_stats().total_fuel_spent + PARSER_FUEL as usize;
        (self.cursor, self.cached_lexeme) = (0, None);
        self.parsed.iter().try_for_each(|&token| parser.consume_token(token).map(drop))?;
        Ok((parser, limit))
    }

    fn move_to(&mut self, target: usize, parser: &mut TokenParser) -> Result<()> {
        let (mut ancestor, mut descent, mut undone) = (target, Vec::new(), 0);
        while self.cursor != ancestor {
            if self.nodes[self.cursor].depth > self.nodes[ancestor].depth {
                undone += self.nodes[self.cursor].parsed.len();
                self.cursor = self.nodes[self.cursor].parent;
            } else {
                descent.push(ancestor);
                ancestor = self.nodes[ancestor].parent;
            }
        }
        parser.rollback(undone)?;
        descent.into_iter().rev().try_for_each(|child| self.descend(child, parser))
    }

    fn descend(&mut self, child: usize, parser: &mut TokenParser) -> Result<()> {
        // The parser adds a row where a lexeme ends. For forced text it has done so in advance.
        let rows = |parser: &TokenParser| parser.parser_stats().rows + parser.parser_stats().cached_rows;
        let (rows_before, was_forced) = (rows(parser), !parser.parser.currently_forced_bytes().is_empty());
        self.nodes[child].parsed.iter().try_for_each(|&token| parser.consume_token(token).map(drop))?;
        if self.nodes[child].lexeme.is_none() {
            self.lexemes += 1;
            let is_new = was_forced || rows(parser) != rows_before;
            self.nodes[child].lexeme = if is_new { Some(self.lexemes) } else { self.nodes[self.cursor].lexeme };
        }
        self.cursor = child;
        Ok(())
    }
}
