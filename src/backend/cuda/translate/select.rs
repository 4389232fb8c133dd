//! From logits to tokens (`kernels/select.cu`, `kernels/rescore.cu`).

use super::translator::Translator;
use crate::backend::cuda::arguments::Frame;
use crate::backend::cuda::selector::Selector;
use crate::backend::cuda::sources::ModuleKind;
use crate::backend::cuda::tiling::stored_type;
use crate::backend::{MatrixId, RESCORED};

impl Translator<'_> {
    pub fn select(&mut self, rescorer: Option<MatrixId>) {
        let frame = Frame { pass: self.placed.map.pass, stamp: 0 };
        let selector =
            Selector::new(frame, self.product, self.product_width, self.rows, rescorer.is_some(), self.scratch);
        self.launches.extend(selector.plain(self.rows));
        if let Some(matrix) = rescorer {
            let placed = &self.placed.map.matrices[matrix.0];
            let module = ModuleKind::Rescore(stored_type(placed.tiling.runs[0].kind));
            let launch =
                self.placed.launch(module, "rescore", [RESCORED, self.rows, 1], 256).with(placed.weights.records);
            let launch = launch.with(placed.weights.row_scales).with(placed.strips).with(self.operand);
            self.launches.push(launch.with(selector.choices));
        }
        self.selector = Some(selector);
    }
}
