//! Turns tokens' bytes into text, and holds back what is not final: half a character, or the start of a stop string.

use std::ops::Range;

use crate::chat::Phase;

pub struct Transcript {
    stops: Vec<String>,
    /// While this is false, a stop string is text like any other.
    pub may_stop: bool,
    phase: Phase,
    /// No stop string starts before this byte, which moves along with the reasoning.
    answer_start: usize,
    /// No stop string ends at or before this byte.
    passed: usize,
    /// Which of them ended the text.
    stop: Option<usize>,
    text: String,
    /// The parts of it that spell control tokens. Stop strings see them, and readers do not.
    unprinted: Vec<Range<usize>>,
    /// The bytes of a character that the next token may complete.
    partial: Vec<u8>,
    /// The bytes of `text` that have been handed out. No stop string can start among them.
    released: usize,
    closed: bool,
}

impl Transcript {
    pub fn new(stops: Vec<String>, phase: Phase) -> Self {
        let (answer_start, passed, text, unprinted, partial, released, closed) = Default::default();
        Self {
            stops,
            may_stop: true,
            phase,
            answer_start,
            passed,
            stop: None,
            text,
            unprinted,
            partial,
            released,
            closed,
        }
    }

    /// True if these bytes complete a stop string. The text then ends before it.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        self.partial.extend_from_slice(bytes);
        let unfinished = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(unfinished).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_go_on { unfinished.len() } else { 0 };
        let start = self.text.len();
        self.text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);
        for (end, byte) in (start + 1..).zip(self.text[start..].bytes()) {
            self.phase = self.phase.after(byte);
            if matches!(self.phase, Phase::Reasoning(_) | Phase::Gap) {
                self.answer_start = end;
            }
        }
        if !self.may_stop {
            self.passed = self.text.len();
        }

        let find = |stop: &String| {
            let from = self.released.max(self.answer_start).max((self.passed + 1).saturating_sub(stop.len()));
            let from = self.text.ceil_char_boundary(from);
            self.text[from..].find(stop).map(|found| from + found).filter(|_| self.phase == Phase::Answer)
        };
        let matches = self.stops.iter().zip(0..).filter_map(|(stop, index)| Some((find(stop)?, index)));
        let Some((found, stop)) = matches.min() else { return false };
        self.stop = Some(stop);
        self.text.truncate(found);
        self.partial.clear();
        self.closed = true;
        true
    }

    /// The same for a control token, which counts only if a stop string spells it.
    pub fn push_unprinted(&mut self, spelling: &str) -> bool {
        if spelling.is_empty() || self.phase.is_reasoning() || !self.stops.iter().any(|stop| stop.contains(spelling)) {
            return false;
        }
        self.text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
        self.unprinted.push(self.text.len()..self.text.len() + spelling.len());
        self.push(spelling.as_bytes())
    }

    /// No more bytes will come, so all that is held back is final.
    pub fn close(&mut self) {
        self.text.push_str(&String::from_utf8_lossy(&std::mem::take(&mut self.partial)));
        self.closed = true;
    }

    /// The text that has become final since the last call.
    pub fn release(&mut self) -> String {
        let open = &self.text[self.released..];
        // Until the phase is decided, a whole stop string may lie in text that turns out to be the answer.
        let is_undecided = matches!(self.phase, Phase::Undecided(_));
        let may_be_stop = |&at: &usize| {
            let is_open = !self.closed && self.released + at >= self.answer_start;
            is_open && self.stops.iter().any(|stop| is_undecided || stop.starts_with(&open[at..]))
        };
        let end = open.char_indices().map(|(at, _)| at).find(may_be_stop).unwrap_or(open.len());
        self.released += end;
        self.printed(self.released - end..self.released)
    }

    fn printed(&self, Range { mut start, end }: Range<usize>) -> String {
        let (mut printed, first) = (String::new(), self.unprinted.partition_point(|part| part.end <= start));
        for part in self.unprinted[first..].iter().take_while(|part| part.start < end) {
            printed += &self.text[start..part.start.max(start)];
            start = part.end.min(end);
        }
        printed + &self.text[start..end]
    }

    /// The stop string that ended the text.
    pub fn stop(&self) -> Option<&str> {
        self.stop.map(|index| &*self.stops[index])
    }

    pub fn into_text(self) -> String {
        self.printed(0..self.text.len())
    }
}

#[cfg(test)]
mod tests {
    use rand::seq::IndexedRandom;
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn a_control_token_can_be_part_of_a_stop_string_and_is_never_printed() {
        let mut transcript = Transcript::new(vec!["<s>user".to_owned()], Phase::Answer);
        assert!(!transcript.push(b"a") && !transcript.push_unprinted("<s>") && !transcript.push(b"us"));
        assert_eq!(transcript.release(), "a");
        assert!(!transcript.push(b"e ") && !transcript.push_unprinted("<s>") && !transcript.push_unprinted("<pad>"));
        assert!(transcript.push(b"user"));
        assert_eq!([transcript.release(), transcript.into_text()], ["use ", "ause "]);
    }

    #[test]
    fn the_stream_is_the_lossy_text_up_to_the_first_stop_string_however_it_is_cut() {
        let mut rng = StdRng::seed_from_u64(4);
        let pieces: [&[u8]; 8] =
            [b"a", b"b", b"ab", "é".as_bytes(), "长".as_bytes(), "🙂".as_bytes(), b"\xf0\x9f", b"\x80"];
        for _ in 0..3000 {
            let bytes: Vec<u8> = (0..20).flat_map(|_| *pieces.choose(&mut rng).unwrap()).copied().collect();
            let stop = [["aab", "é长", "🙂a🙂", "bab", "never"].choose(&mut rng).unwrap().to_string()];
            let (mut transcript, mut streamed, mut rest) =
                (Transcript::new(stop.to_vec(), Phase::Answer), String::new(), &bytes[..]);
            while !rest.is_empty()
                && !transcript.push(rest.split_off(..rng.random_range(0..=rest.len().min(4))).unwrap())
            {
                if rng.random() {
                    streamed += &transcript.release();
                }
            }
            transcript.close();
            streamed += &transcript.release();
            assert_eq!(streamed, String::from_utf8_lossy(&bytes).split(&stop[0]).next().unwrap());
            assert_eq!(streamed, transcript.into_text());
        }
    }
}
