//! From logits to tokens (`kernels/select.cu`).

use super::translator::Translator;
use crate::backend::cuda::arguments::Frame;
use crate::backend::cuda::selector::Selector;

impl Translator<'_> {
    pub fn select(&mut self) {
        let frame = Frame { pass: self.placed.map.pass, stamp: 0 };
        let selector = Selector::new(frame, self.product, self.product_width, self.rows, self.scratch);
        self.launches.extend(selector.plain(self.rows));
        self.selector = Some(selector);
    }
}
