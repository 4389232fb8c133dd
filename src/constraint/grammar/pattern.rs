//! Sets of strings, as the regular expressions that they must match and must not.

use anyhow::Result;
use llguidance::api::ParserLimits;
use llguidance::derivre::RegexAst;
use llguidance::earley::lexerspec::LexerSpec;
use llguidance::regex_to_lark;
use regex_syntax::hir::{Dot, Hir, HirKind, Look, Repetition};
use serde_json::Value;

use super::Grammar;
use crate::chat::{Branch, Kinds, format_pattern};
use crate::format::quoted;
use crate::support::{Refusal, refuse};

const MAX_PATTERN_BYTES: usize = 2048;
/// A class such as `\p{L}` takes 5 KB once its ranges are written out.
const MAX_WRITTEN_BYTES: usize = 64 << 10;
/// The shortest string that a schema may ask for. Text that it forces is held in memory, and encoded at every step.
const MAX_LEAST_LENGTH: u64 = 10_000;
/// A trial visits so many states of a pattern's automaton.
const TRIAL_STATES: usize = 48;
/// llguidance's fuel, for one trial and for all of a grammar. A million take about a tenth of a second.
const TRIAL_FUEL: u64 = 1_000_000;
const FUEL_FOR_ALL_TRIALS: u64 = 20_000_000;

#[derive(Default)]
pub struct Text {
    pub required: Vec<String>,
    forbidden: Vec<String>,
    pub least: u64,
    pub most: Option<u64>,
    /// It has an expression of the user's, which may match nothing or be too slow.
    needs_trial: bool,
}

impl Text {
    /// The strings of a branch, apart from any `enum`. There may be none.
    pub fn of(branch: &Branch<'_>) -> Result<Option<Self>> {
        let (least, most) = branch.bounds("Length");
        if !branch.kinds().has(Kinds::STRING) || most.is_some_and(|most| most < least) {
            return Ok(None);
        }
        if least > MAX_LEAST_LENGTH {
            refuse!("its \"minLength\" is above the limit of {MAX_LEAST_LENGTH}");
        }
        let mut text = Self { least, most: most.map(|most| most.min(i32::MAX as u64)), ..Self::default() };
        for name in branch.all("format").filter_map(Value::as_str) {
            let Some(pattern) = format_pattern(name) else { refuse!("its \"format\" {} is not known", quoted(name)) };
            text.required.push(pattern[1..pattern.len() - 1].to_owned());
        }
        text.needs_trial = text.required.len() + usize::from(least > 0 || most.is_some()) > 1;
        for pattern in branch.all("pattern").filter_map(Value::as_str) {
            text.require(&whole_match(pattern)?);
        }
        Ok(Some(text))
    }

    pub fn is_free(&self) -> bool {
        self.required.is_empty() && self.least == 0 && self.most.is_none()
    }

    pub fn require(&mut self, regex: &str) {
        self.required.push(regex.to_owned());
        self.needs_trial = true;
    }

    pub fn require_one_of<'t>(&mut self, texts: impl Iterator<Item = &'t str>) {
        self.require(&alternation(texts));
    }

    /// As [`require`](Self::require), for an expression of ours that rules out little.
    pub fn allow_only(&mut self, regex: &str) {
        self.needs_trial |= !self.is_free() || !self.forbidden.is_empty();
        self.required.push(regex.to_owned());
    }

    pub fn forbid(&mut self, regex: &str) {
        self.forbidden.push(regex.to_owned());
    }

    pub fn forbid_each(&mut self, texts: &[&str]) {
        self.forbidden.extend((!texts.is_empty()).then(|| alternation(texts.iter().copied())));
    }

    /// Each expression, and whether it must match.
    fn terms(&self) -> impl Iterator<Item = (String, bool)> {
        let most = self.most.map(|most| most.to_string()).unwrap_or_default();
        let is_bounded = self.least > 0 || self.most.is_some();
        let length = (is_bounded || self.required.is_empty()).then(|| format!("(?s:.{{{},{most}}})", self.least));
        let required = length.into_iter().chain(self.required.iter().cloned()).map(|regex| (regex, true));
        required.chain(self.forbidden.iter().map(|regex| (regex.clone(), false)))
    }

    fn lark(&self) -> String {
        let term = |(regex, matches): (String, bool)| {
            format!("{}/{}/", if matches { "" } else { "~" }, regex_to_lark(&regex, ""))
        };
        Vec::from_iter(self.terms().map(term)).join(" & ")
    }

    /// Walks a part of its automaton, both near the start and far from it. Gives the fuel that this took and whether any
    /// string matches, or fails if the fuel runs out.
    fn try_out(&self) -> Result<(u64, bool)> {
        let term = |(regex, matches)| {
            if matches { RegexAst::Regex(regex) } else { RegexAst::Not(Box::new(RegexAst::Regex(regex))) }
        };
        let mut lexer = LexerSpec::new()?;
        lexer.setup_lexeme_class(RegexAst::NoMatch)?;
        let whole = RegexAst::Concat(vec![RegexAst::And(self.terms().map(term).collect()), RegexAst::Byte(b'\n')]);
        let (lexeme, mut chosen) =
            (lexer.add_greedy_lexeme(String::new(), whole, false, None, usize::MAX)?, lexer.alloc_lexeme_set());
        chosen.add(lexeme);
        let mut automaton =
            lexer.to_regex_vec(&mut ParserLimits { initial_lexer_fuel: TRIAL_FUEL, ..ParserLimits::default() })?;
        automaton.set_fuel(TRIAL_FUEL);
        let mut seen = vec![automaton.initial_state(&chosen)];
        let mut open = std::collections::VecDeque::from(seen.clone());
        for visit in 0..TRIAL_STATES {
            let Some(state) = (if visit % 3 == 0 { open.pop_front() } else { open.pop_back() }) else { break };
            for byte in (0..=127).rev() {
                let next = automaton.transition(state, byte);
                if !next.is_dead() && !seen.contains(&next) {
                    seen.push(next);
                    open.push_back(next);
                }
            }
        }
        anyhow::ensure!(!automaton.has_error(), "the fuel ran out");
        Ok((automaton.total_fuel_spent(), !seen[0].is_dead()))
    }
}

impl Grammar {
    /// Whether any string is in the set. One whose masks would hold up the engine is refused.
    pub(super) fn can_match(&mut self, text: &Text) -> Result<bool> {
        if !text.needs_trial {
            return Ok(true);
        }
        let key = text.lark();
        if let Some(&known) = self.tried.get(&key) {
            return Ok(known);
        }
        self.spend_fuel(key.len() as u64)?;
        let trial = llguidance::panic_utils::catch_unwind(|| text.try_out());
        self.spend_fuel(trial.as_ref().map_or(TRIAL_FUEL, |(fuel, _)| *fuel))?;
        let Ok((_, can_match)) = trial else {
            refuse!("a \"pattern\" is too slow to follow; write a repetition with a count, such as [a-z]{{0,80}}");
        };
        self.tried.insert(key, can_match);
        Ok(can_match)
    }

    pub(super) fn spend_fuel(&mut self, fuel: u64) -> Result<()> {
        self.fuel_spent += fuel;
        if self.fuel_spent > FUEL_FOR_ALL_TRIALS {
            refuse!("the schemas together have too many of \"pattern\", \"$ref\" and the like to compile in time");
        }
        Ok(())
    }

    /// A terminal for the strings as they are, with no quotes or escapes.
    pub(super) fn bare_text(&mut self, text: &Text) -> Result<Option<String>> {
        self.can_match(text)?.then(|| self.add("TEXT", &text.lark())).transpose()
    }
}

pub fn alternation<'t>(texts: impl Iterator<Item = &'t str>) -> String {
    Hir::alternation(texts.map(|text| Hir::literal(text.as_bytes())).collect()).to_string()
}

pub fn check_syntax(pattern: &str) -> Result<()> {
    whole_match(pattern).map(drop)
}

/// A pattern may match anywhere in a string, unless it is anchored. This gives the expression for the whole string.
pub fn whole_match(pattern: &str) -> Result<String> {
    if pattern.len() > MAX_PATTERN_BYTES {
        refuse!("a \"pattern\" has {} bytes, above the limit of {MAX_PATTERN_BYTES}", pattern.len());
    }
    let refusal = |cause: &str| Refusal(format!("its \"pattern\" {} {cause}", quoted(pattern)));
    // As in JavaScript, `\d` and `\w` stand for ASCII.
    let parsed = regex_syntax::parse(&regex_to_lark(pattern, "dw"))
        .map_err(|cause| refusal(&format!("has an {}", cause.to_string().lines().last().unwrap_or("error"))))?;
    let whole = unanchored(&unanchored(&parsed, Look::Start), Look::End);
    if !whole.properties().look_set().is_empty() {
        return Err(refusal("has a word boundary, or an anchor that is not at one of its ends").into());
    }
    if whole.properties().minimum_len().is_some_and(|least| least as u64 > MAX_LEAST_LENGTH) {
        return Err(refusal(&format!("matches nothing shorter than the limit of {MAX_LEAST_LENGTH} bytes")).into());
    }
    let written = whole.to_string();
    if written.len() > MAX_WRITTEN_BYTES {
        return Err(refusal("has too many large classes of letters").into());
    }
    Ok(written)
}

/// Takes the anchor off one end, or lets any text stand where there is none.
fn unanchored(pattern: &Hir, anchor: Look) -> Hir {
    let is_anchored = pattern.properties().look_set().contains(anchor);
    match pattern.kind() {
        HirKind::Look(_) if is_anchored => Hir::empty(),
        HirKind::Capture(group) if is_anchored => unanchored(&group.sub, anchor),
        HirKind::Alternation(options) if is_anchored => {
            Hir::alternation(options.iter().map(|option| unanchored(option, anchor)).collect())
        }
        HirKind::Concat(parts) if is_anchored => {
            let (mut parts, end) = (parts.clone(), if anchor == Look::Start { 0 } else { parts.len() - 1 });
            parts[end] = unanchored(&parts[end], anchor);
            Hir::concat(parts)
        }
        _ => {
            let any =
                Hir::repetition(Repetition { min: 0, max: None, greedy: true, sub: Box::new(Hir::dot(Dot::AnyChar)) });
            Hir::concat(if anchor == Look::Start { vec![any, pattern.clone()] } else { vec![pattern.clone(), any] })
        }
    }
}
