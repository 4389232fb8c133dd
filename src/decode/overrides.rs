//! What hidden flags do to one request, for checks. The models and the devices run as they always do.

use anyhow::{Result, ensure};

use super::drafter::Drafter;
use super::proposal::Proposal;
use super::run::RunState;
use super::sizing::{DraftCost, Sizing};
use crate::backend::Choice;
use crate::draft::{Candidates, Cue, Script};

#[derive(Clone, Debug, Default)]
pub struct Overrides {
    /// A script that proposes in place of the draft, for a run that has the engine to itself.
    pub script: Option<Script>,
    /// The step, counted from one, in which the target's pass fails.
    pub fail_at_step: Option<usize>,
    /// The tokens that the target is made to choose.
    pub reply: Option<Vec<u32>>,
    /// The engine fills in the rest: the text that the script is to guess, which is the prompt and its plain continuation,
    /// and the stop token that follows the reply. A model that has none goes on by itself.
    pub reference: Vec<u32>,
    pub stop: Option<u32>,
}

impl Overrides {
    pub(super) fn check_step(&self, step: usize) -> Result<()> {
        ensure!(self.fail_at_step != Some(step), "the device failed in step {step}, as asked");
        Ok(())
    }

    /// Replaces the target's choice of the answer's token of this index.
    pub(super) fn force(&self, choice: &mut Choice, index: usize) {
        let forced = self.reply.as_ref().and_then(|reply| reply.get(index).copied().or(self.stop));
        choice.token = forced.unwrap_or(choice.token);
    }
}

/// A step that a script has a say in.
pub enum ScriptedStep {
    Plain,
    Tree(Box<dyn Candidates>),
}

/// `None` unless the step is a lone run's, whose script does not leave it to the draft.
pub fn scripted_step(runs: &mut [&mut RunState], vocabulary: usize) -> Option<ScriptedStep> {
    let [run] = runs else { return None };
    match run.overrides.script.as_ref()?.cue(run.stats().steps()) {
        Cue::Draft => None,
        Cue::Plain => Some(ScriptedStep::Plain),
        Cue::TreeSpec(spec) => {
            let tree = spec.lay_out(run.position, run.shape.budget, &run.overrides.reference, vocabulary);
            Some(ScriptedStep::Tree(Box::new(tree)))
        }
    }
}

impl ScriptedStep {
    /// A loaded draft runs as usual and is ignored, so that a scripted step takes the time of a real one. Where `auto` rests
    /// the draft, it rests the script too.
    pub fn propose(
        &self,
        drafter: &mut Drafter<'_, '_>,
        sizing: &mut dyn Sizing,
    ) -> Result<(Vec<Proposal>, Option<DraftCost>)> {
        let Self::Tree(tree) = self else {
            drafter.guessers[0].anchor.shape.budget = 0;
            return drafter.propose(sizing);
        };
        let (mut proposals, cost) = drafter.propose(sizing)?;
        if cost.is_some() || drafter.draft.is_none() {
            proposals[0].growth = drafter.grow_alone(&**tree, sizing);
        }
        Ok((proposals, cost))
    }
}
