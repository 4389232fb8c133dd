//! How a prompt is read: its arithmetic, and how many of its tokens go in one pass.
//!
//! Larger passes are faster and take more work space; the results are the same.

use std::iter::successors;

use anyhow::Result;

use super::{Demand, Plan, Planner};
use crate::backend::{Arithmetic, MAX_PREFILL_ROWS, MAX_ROWS};
use crate::support::setting::PREFILL;

/// Placements are chosen with passes of this size, so that speed of prefill never decides what fits.
pub const LEAST_PREFILL_ROWS: usize = MAX_ROWS;
/// For a 27B model, twice as many would take another third of a GiB.
const USUAL_PREFILL_ROWS: usize = 1024;
/// The work on so many tokens lasts as long as uploading all the weights, on an H100 with PCIe 5 and by arithmetic on an
/// RTX 4090 with PCIe 4. Larger passes would gain nothing, and their work space would push more weights off the card.
const ROWS_THAT_HIDE_UPLOADS: f64 = 3300.0;

impl Planner<'_> {
    pub(super) fn wanted_prefill_rows(&self, context: usize, plan: &Plan) -> usize {
        let most = self.placement.entries.iter().map(|entry| entry.device.most_prefill_rows());
        // Each pass reads all the experts, and with a cache uploads most of them.
        let usual = match plan.demand.streamed_share {
            _ if plan.has_expert_cache() => MAX_PREFILL_ROWS,
            Some(share) => 1 << (share * ROWS_THAT_HIDE_UPLOADS).log2().round().clamp(9.0, 12.0) as u32,
            // Each pass rounds all the weights, but it also holds up every other request.
            None if plan.prefill == Arithmetic::Int8 => MAX_PREFILL_ROWS >> u8::from(plan.slots > 1),
            None => USUAL_PREFILL_ROWS << u8::from(self.has_experts()),
        };
        let usual =
            self.setup.longest_prompt.map_or(usual, |tokens| usual.min((tokens * plan.slots).next_power_of_two()));
        most.fold(self.setup.prefill_rows.unwrap_or(usual).min(context.next_power_of_two()), usize::min)
            .max(LEAST_PREFILL_ROWS)
    }

    /// A prompt that outgrows this is read again from its start, which is too dear if any layer is on the CPU. The draft's
    /// device has no say, since the draft must not change an answer.
    pub(super) fn short_prompt_tokens(&self) -> usize {
        self.placement.target_entries().iter().map(|entry| entry.device.short_prompt_tokens()).min().unwrap_or(0)
    }

    /// Gives a plan that fits the largest passes that still do, and a notice if they are smaller than the devices could take.
    pub(super) fn enlarge_passes(&self, mut plan: Plan) -> Result<(Plan, Option<String>)> {
        let wanted = self.wanted_prefill_rows(plan.context, &plan);
        let sizes = successors(Some(wanted), |rows| Some(rows / 2)).take_while(|&rows| rows > LEAST_PREFILL_ROWS);
        let mut rows = LEAST_PREFILL_ROWS;
        for prefill_rows in sizes {
            let larger = self.price(Demand { prefill_rows, ..plan.demand }, plan.split.clone())?;
            if self.placement.shortages(&larger.footprints).is_empty() {
                (plan, rows) = (larger, prefill_rows);
                break;
            }
        }
        let notice = (rows < wanted).then(|| {
            format!("memory is short, so prompts are read {rows} tokens at a time instead of {wanted}, which is slower")
        });
        Ok((plan, notice))
    }

    pub(super) fn arithmetic_notice(&self, plan: &Plan) -> Option<String> {
        self.setup.prefill.filter(|&asked| asked != plan.prefill).map(|asked| {
            format!(
                "{PREFILL} {asked} has no effect: it needs a card of compute capability 7.5 or later, and dense matrices \
                 of six bits or fewer"
            )
        })
    }
}
