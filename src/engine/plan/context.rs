//! The context of a server or a chat, which cannot know its prompts beforehand.

use anyhow::Result;

use super::advice::largest;
use super::{Demand, Plan, Planner};

/// The devices are chosen for this context, so that a longer one never moves layers to a slower device.
const LEAST_CONTEXT: usize = 8192;
/// Where the memory has other uses: on the CPU, beside an expert cache, and where weights stream.
const MOST_WHEN_SHARED: usize = 32768;
const UNIT: usize = 1024;

impl Planner<'_> {
    pub fn largest_context(&mut self) -> Result<usize> {
        let limit = self.models.target.context_limit;
        let least = limit.min(LEAST_CONTEXT);
        let (plan, _) = self.choose(least)?;
        let is_on_cards = self.placement.is_on_gpu() && !plan.has_expert_cache() && plan.streamed_bytes() == 0;
        let most = if is_on_cards { limit } else { limit.min(MOST_WHEN_SHARED) };
        self.lengthen(&plan, least, most)
    }

    pub fn context_between(&mut self, least: usize, most: usize) -> Result<usize> {
        let (plan, _) = self.choose(least)?;
        self.lengthen(&plan, least, most)
    }

    /// The longest context up to `most` that the devices of a plan for `least` can hold.
    fn lengthen(&self, plan: &Plan, least: usize, most: usize) -> Result<usize> {
        let prefill_rows = self.wanted_prefill_rows(most, plan);
        let fits = |context| self.fits(Demand { context, prefill_rows, ..plan.demand }, &plan.split);
        if fits(most)? {
            return Ok(most);
        }
        let units = largest(least / UNIT + 1..most.div_ceil(UNIT), |units| fits(units * UNIT))?;
        Ok(units.map_or(least, |units| units * UNIT))
    }
}
