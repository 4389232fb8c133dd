//! The room for several runs at once.

use anyhow::Result;

use super::{Demand, Planner};
use crate::backend::{Blueprint, Capacity, PAGE_TOKENS};

/// Where the context is ours to choose, further slots may shorten it down to this.
const CONTEXT_BEFORE_SLOTS: usize = 32768;

/// Gives all blueprints the same pages and slots. Returns those, and the most cells that a step writes beyond a text.
///
/// The pages hold one whole context. Each further slot adds what its run cannot fill: the rest of a page, and a step's cells.
pub fn share(blueprints: &mut [Blueprint], context: usize, slots: usize) -> (Capacity, usize) {
    let sequences = blueprints.iter().flat_map(|blueprint| &blueprint.sequences);
    let overhang = sequences.map(|sequence| sequence.cells() - context).max().unwrap_or(0);
    let pages = (context + overhang).div_ceil(PAGE_TOKENS) + (slots - 1) * (1 + overhang.div_ceil(PAGE_TOKENS));
    blueprints.iter_mut().for_each(|blueprint| blueprint.capacity = Capacity { slots, pages });
    (Capacity { slots, pages }, overhang)
}

impl Planner<'_> {
    /// The most slots, up to `most`, that cost a lone run no speed: they move no layer, stream no weight and shrink no pass.
    /// The setup must ask for one slot.
    pub fn spare_slots(&mut self, most: usize, context: Option<usize>) -> Result<usize> {
        let limit = self.models.target.context_limit;
        let context = context.unwrap_or(CONTEXT_BEFORE_SLOTS).clamp(2, limit);
        // A context that does not fit is refused by the plan that follows, or else shortened.
        let Ok((plan, _)) = self.choose(context) else { return Ok(1) };
        let prefill_rows = self.wanted_prefill_rows(context, &plan);
        for slots in (2..=most).rev().filter(|_| plan.streamed_bytes() == 0) {
            let larger = self.price(Demand { slots, prefill_rows, ..plan.demand }, plan.split.clone())?;
            if self.placement.shortages(&larger.footprints).is_empty() {
                return Ok(slots);
            }
        }
        Ok(1)
    }
}
