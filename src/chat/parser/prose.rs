//! Finds the markers in a model's text, and tells those that it uses from those that it only quotes.
//!
//! The reader and the grammars share this, so that they agree on where the reasoning ends and where a call begins. It
//! takes bytes and never looks ahead, and each node of a tree has a copy.

use crate::chat::CallFormat;

pub const THINK: &str = "<think>";
pub const END_OF_THINK: &str = "</think>";
pub const OPENERS: [&str; 2] = ["<tool_call>", "<|tool_call|>"];
pub const FUNCTION: &str = "<function=";
/// A line with so many columns of indentation is a block of code.
const CODE_INDENT: u8 = 4;
const FENCE_LENGTH: u8 = 3;
/// The quotes that differ at their two ends.
const PAIRS: [(&str, &str); 6] =
    [("“", "”"), ("‘", "’"), ("«", "»"), ("「", "」"), ("<code>", "</code>"), ("<pre>", "</pre>")];

/// A marker that counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Marker {
    /// `<think>`, before any other text.
    Think,
    /// `</think>`. One that begins a line in a code fence may be an example, or the fence may never be closed.
    EndOfThink { is_fenced: bool },
    /// One of [`OPENERS`].
    Opener(&'static str),
    /// The first bytes of a call's body in a format, after its opener if it needs one.
    Call(CallFormat),
}

impl Marker {
    /// Whether the reasoning ends here, for one who cannot wait to see what follows.
    pub fn ends_reasoning(self) -> bool {
        matches!(self, Self::EndOfThink { .. })
    }
}

/// Backticks or tildes in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Run {
    byte: u8,
    length: u8,
    starts_line: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Closer {
    Run(Run),
    Quote(u8),
    Text(&'static str),
}

/// Quoted text that began inside a line.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span {
    closer: Closer,
    has_space: bool,
    /// A stray quote must not hide the calls after it, so a span ends with its line, or at most with its paragraph.
    crosses_lines: bool,
    /// One that holds a marker quotes a call, however many lines that takes.
    holds_marker: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Fence {
    run: Run,
    /// Models put fences inside fences of the same length.
    depth: u8,
    /// Whether the line has a run that could close it, and whether a language's name follows that.
    line: Option<bool>,
}

/// The state after some text.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Prose {
    /// The latest bytes, the last one lowest.
    recent: u128,
    /// How many bytes other than white space there have been, as far as it can count.
    written: u8,
    line_has_text: bool,
    indent: u8,
    /// The line is indented code, or a block quote.
    line_is_quoted: bool,
    run: Option<Run>,
    span: Option<Span>,
    fence: Option<Fence>,
    is_escaped: bool,
    /// These two hold for the latest `<`.
    tag_is_quoted: bool,
    tag_starts_line: bool,
    /// Whether only white space has followed an opener, and whether that opener was quoted.
    opener: Option<bool>,
}

impl Prose {
    /// The state at the start of a line that is not the first.
    pub fn after_text() -> Self {
        Self { written: u8::MAX, ..Self::default() }
    }

    /// Takes a byte, and gives the marker that it completes.
    pub fn read(&mut self, byte: u8) -> Option<Marker> {
        let (previous, is_first) = (self.recent as u8, self.written == 0);
        self.recent = self.recent << 8 | u128::from(byte);
        self.end_run(byte, previous);
        if byte.is_ascii_whitespace() {
            self.read_space(byte);
            return None;
        }
        let (starts_line, opener) = (!std::mem::replace(&mut self.line_has_text, true), self.opener.take());
        self.written = self.written.saturating_add(1);
        self.line_is_quoted |= starts_line && (byte == b'>' || self.indent >= CODE_INDENT);
        if byte == b'<' {
            let is_quoted = self.line_is_quoted || self.span.is_some() || self.fence.is_some();
            (self.tag_is_quoted, self.tag_starts_line) = (opener.unwrap_or(is_quoted), starts_line);
        }
        self.read_quotes(byte, previous, starts_line);
        match byte {
            b'{' if opener == Some(false) => Some(Marker::Call(CallFormat::Json)),
            b'[' if opener == Some(false) => Some(Marker::Call(CallFormat::JsonList)),
            b'{' if is_first => Some(Marker::Call(CallFormat::Bare)),
            b'>' | b'=' => self.read_tag(),
            _ => None,
        }
    }

    pub fn read_all(&mut self, text: &str) {
        for byte in text.bytes() {
            self.read(byte);
        }
    }

    /// Whether a tag that began now would be quoted.
    pub fn quotes_next_tag(mut self) -> bool {
        self.read(b'<');
        self.tag_is_quoted
    }

    pub fn is_in_fence(mut self) -> bool {
        self.read(b'\n');
        self.fence.is_some()
    }

    pub fn is_blank(&self) -> bool {
        self.written == 0
    }

    /// How many of the latest bytes may be the beginning of a marker.
    pub fn begun_tag(&self) -> usize {
        let recent = self.recent.to_be_bytes();
        let tail = recent.iter().rposition(|&byte| byte == b'<').map_or(&[][..], |start| &recent[start..]);
        let begins = |tag: &&str| tag.len() > tail.len() && tag.as_bytes().starts_with(tail);
        if [THINK, END_OF_THINK, OPENERS[0], OPENERS[1], FUNCTION].iter().any(begins) { tail.len() } else { 0 }
    }

    /// Whether bytes that hold no whole tag could complete a marker.
    pub fn is_near_marker(&self) -> bool {
        self.is_blank() || self.opener == Some(false) || self.begun_tag() > 0
    }

    fn ends_with(&self, text: &str) -> bool {
        self.recent.to_be_bytes().ends_with(text.as_bytes())
    }

    fn read_tag(&mut self) -> Option<Marker> {
        if self.ends_with(THINK) {
            return (usize::from(self.written) == THINK.len()).then_some(Marker::Think);
        }
        if self.ends_with(END_OF_THINK) {
            let counts = self.tag_starts_line || !self.tag_is_quoted;
            return counts.then_some(Marker::EndOfThink { is_fenced: self.fence.is_some() });
        }
        let marker = match OPENERS.into_iter().find(|opener| self.ends_with(opener)) {
            Some(opener) => {
                self.opener = Some(self.tag_is_quoted);
                Marker::Opener(opener)
            }
            None if self.ends_with(FUNCTION) => Marker::Call(CallFormat::Xml),
            None => return None,
        };
        self.span.iter_mut().for_each(|span| span.holds_marker = true);
        (!self.tag_is_quoted).then_some(marker)
    }

    fn read_space(&mut self, byte: u8) {
        self.is_escaped = false;
        if byte != b'\n' {
            self.indent = self.indent.saturating_add(if byte == b'\t' { CODE_INDENT } else { 1 });
            self.span.iter_mut().for_each(|span| span.has_space |= byte != b'\r');
            return;
        }
        if let Some(fence) = &mut self.fence {
            match fence.line.take() {
                Some(true) => fence.depth = fence.depth.saturating_add(1),
                Some(false) if fence.depth > 0 => fence.depth -= 1,
                Some(false) => self.fence = None,
                None => {}
            }
        }
        match self.span {
            Some(Span { closer: Closer::Run(run), has_space, .. })
                if run.length >= FENCE_LENGTH && (run.starts_line || !has_space) =>
            {
                (self.span, self.fence) = (None, Some(Fence { run, depth: 0, line: None }));
            }
            Some(span) if span.holds_marker || span.crosses_lines && self.line_has_text => {}
            _ => self.span = None,
        }
        (self.line_has_text, self.indent, self.line_is_quoted) = (false, 0, false);
    }

    fn read_quotes(&mut self, byte: u8, previous: u8, starts_line: bool) {
        let is_escaped = std::mem::take(&mut self.is_escaped);
        if let Some(run) = &mut self.run {
            run.length = run.length.saturating_add(1);
            return;
        }
        let closer = self.span.map(|span| span.closer);
        // A backslash is plain text in code, and quotes the next byte in prose and in strings.
        self.is_escaped = byte == b'\\' && !is_escaped && matches!(closer, None | Some(Closer::Quote(_)));
        let is_run = match closer {
            None => byte == b'`' || byte == b'~' && starts_line,
            Some(Closer::Run(run)) => byte == run.byte,
            // Only the next byte tells a closing quote from an apostrophe.
            Some(Closer::Quote(quote)) => byte == quote && quote == b'\'',
            Some(Closer::Text(_)) => false,
        };
        match closer {
            _ if is_escaped => {}
            _ if is_run => self.run = Some(Run { byte, length: 1, starts_line }),
            None if self.fence.is_some() => {
                self.fence.iter_mut().flat_map(|fence| &mut fence.line).for_each(|is_named| *is_named = true);
            }
            None if b"\"'".contains(&byte) && opens_quote(byte, previous) => self.open(Closer::Quote(byte), false),
            None if byte == b'>' || !byte.is_ascii() => {
                if let Some((opening, closing)) = PAIRS.into_iter().find(|(opening, _)| self.ends_with(opening)) {
                    self.open(Closer::Text(closing), opening.is_ascii());
                }
            }
            Some(Closer::Quote(quote)) if byte == quote => self.span = None,
            Some(Closer::Text(closing)) if self.ends_with(closing) => self.span = None,
            _ => {}
        }
    }

    /// Acts on a run once `next` shows how long it is.
    fn end_run(&mut self, next: u8, last: u8) {
        let Some(run) = self.run.take_if(|_| next != last) else { return };
        // Models also close a fence right after the last letter of their code.
        let before = self.recent.checked_shr(8 * (u32::from(run.length) + 1)).unwrap_or(0) as u8;
        let is_placed = run.starts_line || next == b'\n' && run.byte == b'`' && !before.is_ascii_whitespace();
        match (&mut self.fence, self.span.map(|span| span.closer)) {
            (Some(fence), _) if is_placed && run.byte == fence.run.byte && run.length >= fence.run.length => {
                fence.line = Some(false);
            }
            (Some(_), _) => {}
            (None, None) if run.byte == b'~' && run.length < FENCE_LENGTH => {}
            // A backtick before a space is mentioned, and opens nothing that could last.
            (None, None) => self.open(Closer::Run(run), next != b' '),
            (None, Some(Closer::Run(opening))) if opening.length != run.length => {}
            (None, Some(Closer::Quote(_))) if next.is_ascii_alphabetic() => {}
            (None, Some(_)) => self.span = None,
        }
    }

    fn open(&mut self, closer: Closer, crosses_lines: bool) {
        self.span = Some(Span { closer, has_space: false, crosses_lines, holds_marker: false });
    }
}

/// After a word, these bytes are apostrophes, inches or the ends of quotes.
fn opens_quote(quote: u8, previous: u8) -> bool {
    previous <= b' ' || b"([{:,=*".contains(&previous) || quote == b'"' && !previous.is_ascii()
}
