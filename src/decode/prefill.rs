//! One pass over the prompts of some requests.

use anyhow::Result;

use super::decoder::Decoder;
use super::run::RunState;
use super::steering::run_steered;
use crate::backend::{ExpertTraffic, PAGE_TOKENS, Pass, Rows};
use crate::draft::DraftState;
use crate::model::Chunk;
use crate::tree::Tree;

impl Decoder {
    /// Reads so many more tokens of each run's prompt. After a prompt's last, the target chooses its first token.
    /// Errors are as for [`step`](Self::step). A draft that is resting puts off what it can.
    pub fn prefill(&mut self, runs: &mut [(&mut RunState, usize)], is_draft_resting: bool) -> Result<()> {
        runs.iter().for_each(|(run, _)| run.report_progress(run.position, &*self.monitor));
        self.monitor.check()?;
        self.read(runs, is_draft_resting)?;
        let (mut first_row, mut read) = (0, Vec::new());
        for (run, tokens) in runs {
            let (start, end) = (run.position, run.position + *tokens);
            if run.request().prompt_logprobs {
                let (next, top) =
                    (&run.prompt[start + 1..run.prompt.len().min(end + 1)], run.request().logprobs.max(1));
                let scored = run.output.score_prompt(self.target.score(&mut self.devices, first_row, next, top)?);
                scored.unwrap_or_else(|error| run.fail(error, &*self.monitor));
            }
            (run.position, first_row) = (end, first_row + *tokens);
            if end == run.prompt.len() && run.finish().is_none() {
                run.report_progress(end, &*self.monitor);
                read.push((&mut **run, [first_row - 1]));
            }
        }
        if read.is_empty() { Ok(()) } else { self.predict(&mut read) }
    }

    fn read(&mut self, runs: &mut [(&mut RunState, usize)], is_draft_resting: bool) -> Result<()> {
        // A later request may resume from a cached prompt with a draft, even if this one has none.
        let is_drafted = runs.iter().any(|(run, _)| run.shape.budget > 0 || run.lease.is_cached());
        let may_put_off = Vec::from_iter(runs.iter().map(|(run, tokens)| {
            is_draft_resting && run.profile.is_some() && run.position + tokens == run.prompt.len()
        }));
        let chunks = runs.iter_mut().map(|(run, tokens)| {
            let (tokens, is_short_prompt) = (&run.prompt[run.position..][..*tokens], self.target.is_short(&run.prompt));
            (Chunk { place: run.lease.place(), start: run.position, tokens, is_short_prompt }, &mut run.draft)
        });
        let mut chunks = Vec::from_iter(chunks);
        self.target.prefill(&mut self.devices, &Vec::from_iter(chunks.iter().map(|(chunk, _)| *chunk)))?;
        if let Some(draft) = self.draft.as_mut().filter(|_| is_drafted) {
            let rows = chunks.iter().map(|(chunk, _)| chunk.tokens.len()).sum();
            match draft.feed() {
                Some(feed) => feed.fetch_chunks(&mut self.devices, rows)?,
                None => put_off_tails(&mut chunks, &may_put_off),
            }
            if !chunks.is_empty() {
                draft.prefill(&mut self.devices, &mut chunks)?;
            }
        }
        // Otherwise a long prompt would queue up on a GPU, beyond the reach of an interrupt.
        self.devices.synchronize()
    }

    /// Chooses the first token of each run, whose prompt has ended in that row of the latest pass.
    fn predict(&mut self, runs: &mut [(&mut RunState, [usize; 1])]) -> Result<()> {
        let roots = Vec::from_iter(runs.iter().map(|(run, _)| Tree::new(run.prompt[run.position - 1])));
        let (mut batch, mut rules) = (Vec::new(), Vec::new());
        for ((run, sources), root) in runs.iter_mut().zip(&roots) {
            let pass = Pass::new(run.position - 1, Rows::Consecutive(1));
            batch.push(Pass { place: run.lease.place(), sources, selection: run.request().selection(), ..pass });
            rules.push((&mut run.rules, root));
        }
        let choices = run_steered(batch, &mut rules, &mut |batch| self.target.predict(&mut self.devices, batch))?;
        // The steps count from here.
        let traffic = self.devices.take_expert_traffic().map(|_| ExpertTraffic::default());
        for ((run, _), choices) in runs.iter_mut().zip(choices) {
            run.output.stats.experts = traffic;
            let accepted = choices.and_then(|mut choices| run.accept_first(choices.remove(0), self.draft.as_deref()));
            accepted.unwrap_or_else(|error| run.fail(error, &*self.monitor));
        }
        Ok(())
    }
}

/// Moves the tokens after the last whole page of some chunks to their backlogs, where a draft without taps may never need them.
/// Whole pages cannot wait, since the prefix cache shares them.
fn put_off_tails(chunks: &mut Vec<(Chunk<'_>, &mut DraftState)>, may_put_off: &[bool]) {
    for ((chunk, state), _) in chunks.iter_mut().zip(may_put_off).filter(|(_, may)| **may) {
        let tail = ((chunk.start + chunk.tokens.len()) % PAGE_TOKENS).min(chunk.tokens.len());
        let (pages, tail) = chunk.tokens.split_at(chunk.tokens.len() - tail);
        (chunk.tokens, state.backlog) = (pages, tail.to_vec());
    }
    chunks.retain(|(chunk, _)| !chunk.tokens.is_empty());
}
