//! Reads what follows the reasoning: text and calls.

use std::mem::take;
use std::sync::Arc;

use sha2::{Digest, Sha256};

use super::json::{JsonCall, bare_calls};
use super::prose::{FUNCTION, OPENERS, Prose};
use super::scan::{Found, Input, Miss, Offer, Outcome};
use super::xml::XmlCall;
use crate::chat::{CallFormat, ChatPrompt, Event, Tool};

#[derive(Default)]
enum State {
    #[default]
    Text,
    Xml(XmlCall),
    Json(JsonCall),
    /// A closing tag may follow, or in a list the next call.
    AfterCall,
}

#[derive(Default)]
pub struct Content {
    offer: Arc<Offer>,
    id_prefix: String,
    state: State,
    prose: Prose,
    /// The text that has arrived and is not yet used.
    pending: String,
    /// White space that is passed on only if more text follows it.
    gap: String,
    has_text: bool,
    /// Whether a marker came after the last text.
    follows_marker: bool,
    /// So many bytes of what is held back are a begun answer's, which the client has already.
    borrowed: usize,
    calls: usize,
    /// Whether the current call has been announced and not ended.
    call_is_open: bool,
    /// The text of the current call, which goes back as text if it turns out to be none.
    call_text: String,
    in_list: bool,
    /// How many bytes of the input were left at the first of the calls that no text has followed.
    closing_calls: Option<usize>,
    events: Vec<Event>,
}

impl Content {
    pub fn new(prompt: &ChatPrompt, tools: &[Tool], has_grammar: bool) -> Self {
        let digest = Sha256::digest(bytemuck::cast_slice(&prompt.tokens));
        let is_narrowed = tools.len() < prompt.tools.len();
        let offer = Offer { tools: tools.to_vec(), is_narrowed, format: prompt.call_format, has_grammar };
        let mut content = Self { offer: Arc::new(offer), id_prefix: format!("call_{digest:.16x}"), ..Self::default() };
        content.go_on_from(&prompt.begun);
        content
    }

    /// Of a begun answer, only a call that it leaves open is passed on, since a client cannot use half of one.
    fn go_on_from(&mut self, begun: &str) {
        let mut events = self.read(Input { text: begun, is_last: false, ended_by_model: false });
        let start = events.iter().rposition(|event| matches!(event, Event::CallStart { .. }));
        self.events = start.filter(|_| self.call_is_open).map_or_else(Vec::new, |start| events.split_off(start));
        self.borrowed = self.call_text.len() + self.pending.len();
        self.gap.clear();
    }

    /// Notes that the reasoning has just been closed.
    pub fn follow_marker(&mut self) {
        self.follows_marker = true;
    }

    /// Where the calls begin with which a whole text ends.
    pub fn closing_calls(&self, text: &str) -> Option<usize> {
        let mut trial = Self { offer: Arc::clone(&self.offer), prose: Prose::after_text(), ..Self::default() };
        trial.read(Input { text, is_last: true, ended_by_model: true });
        trial.closing_calls.map(|left| text.len() - left)
    }

    pub fn read(&mut self, input: Input<'_>) -> Vec<Event> {
        let pending = take(&mut self.pending) + input.text;
        let mut input = Input { text: &pending, ..input };
        while let Some(next) = match self.state {
            State::Text => self.text(&mut input),
            State::Xml(_) | State::Json(_) => self.call(&mut input),
            State::AfterCall => self.after_call(&mut input),
        } {
            self.state = next;
        }
        self.pending = input.text.to_owned();
        if input.is_last && !self.follows_marker && !self.gap.is_empty() {
            self.events.push(Event::Content(take(&mut self.gap)));
        }
        take(&mut self.events)
    }

    fn text(&mut self, input: &mut Input<'_>) -> Option<State> {
        if self.offer.format == CallFormat::Bare && self.prose.is_blank() {
            match bare_calls(*input, &self.offer) {
                Ok(found) => {
                    found.into_iter().for_each(|found| self.announce(found));
                    input.text = "";
                }
                Err(Miss::Wait) => return None,
                Err(Miss::No) => {}
            }
        }
        loop {
            let before_tag = input.take(input.text.find('<').unwrap_or(input.text.len()));
            self.emit(before_tag);
            if input.text.is_empty() {
                return None;
            }
            match self.opening(input) {
                Ok(next) => return Some(next),
                Err(Miss::Wait) => return None,
                Err(Miss::No) => self.emit(input.take(1)),
            }
        }
    }

    /// Takes the beginning of a call, if there is one at this `<`.
    fn opening(&mut self, input: &mut Input<'_>) -> Result<State, Miss> {
        if self.offer.tools.is_empty() || self.prose.quotes_next_tag() {
            return Err(Miss::No);
        }
        let mut ahead = *input;
        let has_opener = ahead.optional(&OPENERS)?.is_some();
        let format = match { ahead }.word(if has_opener { &[FUNCTION, "{", "["] } else { &[FUNCTION] })? {
            "{" => CallFormat::Json,
            "[" => CallFormat::JsonList,
            _ => CallFormat::Xml,
        };
        if self.offer.has_grammar && format != self.offer.format {
            return Err(Miss::No);
        }
        let state = if format == CallFormat::Xml {
            let (name, call) = XmlCall::open(&mut ahead, has_opener, &self.offer)?;
            self.announce(Found::Name(name.to_owned()));
            State::Xml(call)
        } else {
            ahead.word(if format == CallFormat::JsonList { &["["] } else { &[""] })?;
            { ahead }.word(&["{"])?;
            State::Json(JsonCall::default())
        };
        self.closing_calls.get_or_insert(input.text.len());
        self.in_list = format == CallFormat::JsonList;
        self.call_text = input.take(input.text.len() - ahead.text.len()).to_owned();
        Ok(state)
    }

    fn call(&mut self, input: &mut Input<'_>) -> Option<State> {
        let (before, mut found) = (input.text, Vec::new());
        let outcome = match &mut self.state {
            State::Xml(call) => call.read(input, &self.offer, &mut found),
            State::Json(call) => call.read(input, &self.offer, &mut found),
            _ => unreachable!("only a call is read here"),
        };
        self.call_text += &before[..before.len() - input.text.len()];
        found.into_iter().for_each(|found| self.announce(found));
        match outcome {
            Outcome::Waiting => None,
            Outcome::Done => {
                self.call_text.clear();
                Some(State::AfterCall)
            }
            Outcome::Broken => {
                let (text, was_open) = (take(&mut self.call_text), take(&mut self.call_is_open));
                self.events.extend(was_open.then_some(Event::CallCut));
                // A call that a limit cut is dropped. One that the model got wrong is shown, so that the user sees why.
                if was_open && input.is_last && !input.ended_by_model {
                    input.text = "";
                } else {
                    self.emit(&text);
                }
                Some(State::Text)
            }
        }
    }

    fn after_call(&mut self, input: &mut Input<'_>) -> Option<State> {
        // Models also write a brace too many, and closing tags twice.
        let closings = ["</tool_call>", "</function>", "}", "]", ","];
        let (mut ahead, expected) = (*input, &closings[..if self.in_list { 5 } else { 3 }]);
        let next = ahead.word(expected).and_then(|word| match word {
            "," => { ahead }.word(&["{"]).map(|_| State::Json(JsonCall::default())),
            "</tool_call>" => Ok(State::Text),
            _ => Ok(State::AfterCall),
        });
        match next {
            Ok(next) => {
                input.text = ahead.text;
                Some(next)
            }
            Err(Miss::Wait) => None,
            Err(Miss::No) => {
                // A limit may have cut the closing tag, and its beginning is no content.
                if input.is_cut_within(expected) {
                    input.text = "";
                }
                Some(State::Text)
            }
        }
    }

    fn announce(&mut self, found: Found) {
        self.events.push(match found {
            Found::Name(name) => {
                (self.calls, self.call_is_open, self.follows_marker) = (self.calls + 1, true, true);
                self.gap.clear();
                Event::CallStart { id: format!("{}{}", self.id_prefix, self.calls), name }
            }
            Found::Arguments(json) if json.is_empty() => return,
            Found::Arguments(json) => Event::CallArguments(json),
            Found::End => {
                (self.call_is_open, self.borrowed, self.prose) = (false, 0, Prose::after_text());
                Event::CallEnd
            }
        });
    }

    /// The white space around a marker belongs to the marker, but the indent of the content's first line is kept.
    fn emit(&mut self, text: &str) {
        self.prose.read_all(text);
        let known = self.borrowed.min(text.len());
        self.borrowed -= known;
        let text = &text[text.ceil_char_boundary(known)..];
        let (words, space) = text.split_at(text.trim_end().len());
        if !words.is_empty() {
            let mut text = take(&mut self.gap) + words;
            if self.follows_marker && !self.has_text {
                let blank = &text[..text.len() - text.trim_start().len()];
                text.drain(..blank.rfind('\n').map_or(0, |newline| newline + 1));
            }
            (self.has_text, self.follows_marker, self.closing_calls) = (true, false, None);
            match self.events.last_mut() {
                Some(Event::Content(last)) => *last += &text,
                _ => self.events.push(Event::Content(text)),
            }
        }
        self.gap += space;
    }
}
