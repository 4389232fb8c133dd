//! Breaks streamed prose between words, where a terminal would break it at the last column.

use console::{Style, measure_text_width};

const TAB_COLUMNS: usize = 8;

#[derive(Default)]
pub struct Wrapper {
    /// The terminal's columns, which the user may change during an answer.
    pub width: usize,
    column: usize,
    /// The spaces before the word. They are dropped if the word begins a new line.
    spaces: usize,
    /// The word so far, in pieces of one style. It is held back until it is known where it goes.
    word: Vec<(String, Style)>,
    word_width: usize,
    /// The start of the model's current line, as far as it takes to tell a code fence.
    head: String,
    /// Code is left to the terminal, so that it can be copied with no line breaks but its own.
    is_in_fence: bool,
}

impl Wrapper {
    /// Adds to `out` what can be shown now.
    pub fn push(&mut self, text: &str, style: &Style, out: &mut String) {
        for piece in text.split_inclusive('\n') {
            let line = piece.strip_suffix('\n').unwrap_or(piece);
            if self.head.len() < 3 {
                self.head += if self.head.is_empty() { line.trim_start() } else { line };
            }
            match self.is_in_fence {
                true if line.is_empty() => {}
                true => *out += &style.apply_to(line).to_string(),
                false => line.chars().for_each(|character| self.add(character, style, out)),
            }
            if line.len() < piece.len() {
                self.flush(out);
                out.push('\n');
                self.is_in_fence ^= self.head.starts_with("```") || self.head.starts_with("~~~");
                (self.column, self.spaces, self.head) = (0, 0, String::new());
            }
        }
    }

    /// Forgets the text so far, which must have ended its line.
    pub fn begin_anew(&mut self) {
        *self = Self { width: self.width, ..Self::default() };
    }

    fn add(&mut self, character: char, style: &Style, out: &mut String) {
        let columns = measure_text_width(character.encode_utf8(&mut [0; 4]));
        // Chinese and Japanese have no spaces, and may be broken before any of their wide characters.
        if matches!(character, ' ' | '\t') || columns > 1 || self.word_width + columns > self.width {
            self.flush(out);
        }
        match (character, self.word.last_mut()) {
            (' ', _) => return self.spaces += 1,
            ('\t', _) => return self.spaces += TAB_COLUMNS - (self.column + self.spaces) % TAB_COLUMNS,
            (_, Some((piece, own))) if own == style => piece.push(character),
            _ => self.word.push((character.into(), style.clone())),
        }
        self.word_width += columns;
    }

    /// Places the word that is held back.
    pub fn flush(&mut self, out: &mut String) {
        if self.word.is_empty() {
            return;
        }
        // A word that fills a whole line, such as an address, goes on unbroken.
        let goes_on = self.spaces == 0 && self.column >= self.width && self.word.iter().all(|word| word.0.is_ascii());
        if self.column + self.spaces + self.word_width > self.width && self.column > 0 {
            out.extend((!goes_on).then_some('\n'));
            (self.column, self.spaces) = (0, 0);
        }
        *out += &" ".repeat(self.spaces);
        out.extend(self.word.drain(..).map(|(piece, style)| style.apply_to(piece).to_string()));
        self.column += std::mem::take(&mut self.spaces) + std::mem::take(&mut self.word_width);
    }
}

#[cfg(test)]
mod tests {
    use rand::prelude::*;

    use super::*;

    fn wrapped(text: &str, width: usize, piece_length: usize) -> String {
        let (mut wrapper, mut out) = (Wrapper { width, ..Wrapper::default() }, String::new());
        for piece in Vec::from_iter(text.chars()).chunks(piece_length) {
            wrapper.push(&String::from_iter(piece), &Style::new(), &mut out);
        }
        wrapper.flush(&mut out);
        out
    }

    #[test]
    fn words_stay_whole_and_lines_fit_however_the_text_is_cut() {
        let mut random = StdRng::seed_from_u64(1);
        for _ in 0..500 {
            let words = ["a ", "sky ", "Größe, ", "scattering  ", "\n", "\n  - "];
            let text = String::from_iter((0..30).map(|_| *words.choose(&mut random).unwrap()));
            let (width, piece_length) = (random.random_range(16..40), random.random_range(1..9));
            let shown = wrapped(&text, width, piece_length);
            assert!(shown.lines().all(|line| measure_text_width(line) <= width), "{shown}");
            assert!(shown.split_whitespace().eq(text.split_whitespace()), "{shown}");
            assert_eq!(shown, wrapped(&text, width, usize::MAX));
        }
    }

    #[test]
    fn code_and_long_words_are_not_broken_and_chinese_is() {
        let code = "```py\nx = one + two + three\n```\n";
        assert_eq!(wrapped(&format!("{code}one two three"), 8, 2), format!("{code}one two\nthree"));
        assert_eq!(wrapped("at https://a.example/b ok", 8, 3), "at\nhttps://a.example/b ok");
        assert_eq!(wrapped("天空为什么是蓝色的", 8, 1), "天空为什\n么是蓝色\n的");
    }
}
