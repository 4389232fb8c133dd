//! From logits to tokens (`kernels/select.cu`).

use super::translator::Translator;
use crate::backend::MAX_TOP;
use crate::backend::cuda::arguments::Vocabulary;
use crate::backend::cuda::memory_map::Use;
use crate::backend::cuda::pass::choice_words;
use crate::backend::cuda::sources::ModuleKind;

impl Translator<'_> {
    pub fn select(&mut self) {
        // Mirrors `THREADS` and `Stretch` in `kernels/select.cu`.
        const STRETCHES: usize = 1024;
        const STRETCH_BYTES: usize = 32;
        let stretch_length = self.product_width.div_ceil(STRETCHES).next_multiple_of(256);
        let vocabulary = Vocabulary {
            stretches: self.scratch.take(Use::Stretches, self.rows * STRETCHES * STRETCH_BYTES),
            size: self.product_width as u32,
            stretch_length: stretch_length as u32,
        };
        let choices = self.scratch.take(Use::Choices, 4 * self.rows * choice_words(MAX_TOP));
        let grid = [self.product_width.div_ceil(8 * stretch_length), self.rows, 1];
        let survey = self.placed.launch(ModuleKind::Select, "survey", grid, 256);
        let choose = self.placed.launch(ModuleKind::Select, "choose", [self.rows, 1, 1], STRETCHES);
        self.launches.push(survey.with(self.product).with(vocabulary));
        self.launches.push(choose.with(self.product).with(vocabulary).with(choices));
    }
}
