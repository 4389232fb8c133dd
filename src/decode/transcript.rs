//! Turns tokens' bytes into text, and holds back what is not final: half a character, or the start of a stop string.

use std::ops::Range;

pub struct Transcript {
    stops: Vec<String>,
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
    pub fn new(stops: Vec<String>) -> Self {
        let (text, unprinted, partial) = Default::default();
        Self { stops, stop: None, text, unprinted, partial, released: 0, closed: false }
    }

    /// True if these bytes complete a stop string. The text then ends before it.
    pub fn push(&mut self, bytes: &[u8]) -> bool {
        self.partial.extend_from_slice(bytes);
        let unfinished = self.partial.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_go_on = str::from_utf8(unfinished).is_err_and(|error| error.error_len().is_none());
        let whole = self.partial.len() - if may_go_on { unfinished.len() } else { 0 };
        self.text.push_str(&String::from_utf8_lossy(&self.partial[..whole]));
        self.partial.drain(..whole);

        let open = &self.text[self.released..];
        let matches = self.stops.iter().zip(0..).filter_map(|(stop, index)| Some((open.find(stop)?, index)));
        let Some((found, stop)) = matches.min() else { return false };
        self.stop = Some(stop);
        self.text.truncate(self.released + found);
        self.partial.clear();
        self.closed = true;
        true
    }

    /// The same for a control token, which counts only if a stop string spells it.
    pub fn push_unprinted(&mut self, spelling: &str) -> bool {
        if spelling.is_empty() || !self.stops.iter().any(|stop| stop.contains(spelling)) {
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
        let may_be_stop = |&at: &usize| !self.closed && self.stops.iter().any(|stop| stop.starts_with(&open[at..]));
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
        let mut transcript = Transcript::new(vec!["<s>user".to_owned()]);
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
            let (mut transcript, mut streamed, mut rest) = (Transcript::new(stop.to_vec()), String::new(), &bytes[..]);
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
