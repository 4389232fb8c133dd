//! A made-up draft, target and clock, around the real builder and policy.

use std::time::Duration;

use anyhow::Result;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Costs, Curve, LADDER, Policy};
use crate::backend::{MAX_ROWS, Place, Rule};
use crate::constraint::Rules;
use crate::decode::{Clock, DraftCost, Drafter, Guesser, Profile, Sizing};
use crate::draft::{
    Anchor, Candidate, Candidates, DraftModel, DraftNode, DraftState, DraftTraits, Ending, Frontier, Kept, Shape,
    TapFeed,
};
use crate::model::{Chunk, Devices, Holder};

const SIBLINGS: usize = 8;
const BLOCK: usize = 15;
/// What the target says when no candidate is right. A candidate's token is its rank.
const UNFORESEEN: u32 = 1000;

/// How a draft guesses.
#[derive(Clone, Copy)]
pub struct Talent {
    /// The mean log-odds of its best candidate, which vary from position to position.
    pub sureness: f32,
    /// The true chance of a candidate of this rank, given what the draft claims and that those before it are wrong.
    pub truth: fn(usize, f32) -> f32,
}

/// For each position of a text, the draft's candidates and the target's token.
pub struct Text(pub Vec<(Vec<Candidate>, u32)>);

impl Text {
    pub fn new(length: usize, Talent { sureness, truth }: Talent, seed: u64) -> Self {
        let (mut rng, mut mood) = (StdRng::seed_from_u64(seed), 0.0);
        let position = |_| {
            // Easy and hard stretches take turns.
            mood = 0.7 * mood + rng.random_range(-2.2..2.2);
            let best = (1.0 + f32::exp(-sureness - mood)).recip();
            let (mut candidates, mut token, mut left) = (Vec::new(), None, 1.0);
            for rank in 0..SIBLINGS {
                let share = if rank == 0 { best } else { best.min(0.7 / (rank + 1) as f32) };
                candidates.push((rank as u32, (left * share).max(1e-12).ln()));
                token = token.or((rng.random::<f32>() < truth(rank, share)).then_some(rank as u32));
                left *= 1.0 - share;
            }
            (candidates, token.unwrap_or(UNFORESEEN))
        };
        Self((0..length).map(position).collect())
    }
}

/// Times in milliseconds.
#[derive(Clone, Copy)]
pub struct Machine {
    pub step: fn(usize) -> f64,
    pub first_pass: f64,
    /// With one, the draft goes level by level; without, it guesses a block at once.
    pub further_pass: Option<f64>,
}

impl Machine {
    pub fn costs(&self) -> Costs {
        let step = Curve(LADDER.map(|rows| (rows, (self.step)(rows))).to_vec());
        Costs { step, first_pass: self.first_pass, further_pass: self.further_pass.unwrap_or(0.0) }
    }

    /// What passes of the draft over so many rows cost, in its passes of one row.
    fn further_units(&self, passes: &[usize]) -> f64 {
        passes.iter().map(|&rows| (self.step)(rows) / (self.step)(1)).sum()
    }
}

/// What the draft has looked at for one run.
struct Guesses<'a> {
    /// The text from the anchor on.
    text: &'a [(Vec<Candidate>, u32)],
    /// For each draft node, its depth and where its candidates lead.
    draft_nodes: Vec<(usize, [Option<DraftNode>; SIBLINGS])>,
}

impl Candidates for Guesses<'_> {
    fn after(&self, draft_node: DraftNode) -> &[Candidate] {
        let position = self.draft_nodes.get(draft_node.0).and_then(|(depth, _)| self.text.get(*depth));
        position.map_or(&[], |(candidates, _)| candidates)
    }

    fn follow(&self, draft_node: DraftNode, _: u32, rank: Option<usize>) -> Option<DraftNode> {
        self.draft_nodes[draft_node.0].1[rank?]
    }

    fn can_explore(&self, _: DraftNode) -> bool {
        true
    }
}

struct MadeUpDraft<'a> {
    text: &'a Text,
    context: usize,
    by_level: bool,
    members: Vec<Guesses<'a>>,
}

impl DraftModel for MadeUpDraft<'_> {
    fn traits(&self) -> DraftTraits {
        DraftTraits { pays_to_explore: self.by_level, ..DraftTraits::default() }
    }

    fn holders(&self) -> Vec<Holder> {
        Vec::new()
    }

    fn feed(&self) -> Option<&TapFeed> {
        None
    }

    fn prefill(&mut self, _: &mut Devices, _: &mut [(Chunk<'_>, &mut DraftState)]) -> Result<()> {
        Ok(())
    }

    fn begin(&mut self, _: &mut Devices, anchors: &[(Anchor<'_>, &DraftState)], _: bool) -> Result<()> {
        let known = if self.by_level { 1 } else { BLOCK };
        let draft_node = |depth: usize| (depth, [Some(DraftNode(depth + 1)).filter(|_| !self.by_level); SIBLINGS]);
        let guesses =
            |start| Guesses { text: &self.text.0[start..], draft_nodes: (0..known).map(draft_node).collect() };
        self.members = anchors.iter().map(|(anchor, _)| guesses(anchor.start - self.context)).collect();
        Ok(())
    }

    fn candidates(&self, member: usize) -> &dyn Candidates {
        &self.members[member]
    }

    fn explore(&mut self, _: &mut Devices, frontiers: &[(Place<'_>, &Frontier)]) -> Result<bool> {
        let mut has_explored = false;
        for (Guesses { draft_nodes, .. }, (_, frontier)) in self.members.iter_mut().zip(frontiers) {
            for leaf in frontier.nodes.iter().filter(|leaf| 0.8 * leaf.probability >= frontier.threshold) {
                draft_nodes[leaf.parent.0].1[leaf.token as usize] = Some(DraftNode(draft_nodes.len()));
                draft_nodes.push((draft_nodes[leaf.parent.0].0 + 1, [None; SIBLINGS]));
                has_explored = true;
            }
        }
        Ok(has_explored)
    }

    fn commit(&mut self, _: &mut Devices, _: &mut [Kept<'_>]) -> Result<()> {
        Ok(())
    }
}

#[derive(Default)]
pub struct Run {
    /// The time for the whole text.
    pub milliseconds: f64,
    /// For each step, the first run's position and its tree's nodes, if the draft ran.
    pub steps: Vec<(usize, Option<usize>)>,
    /// Of all nodes, those that were not their parent's best candidate.
    pub siblings: usize,
}

pub struct Trial<'a> {
    pub text: &'a Text,
    pub machine: Machine,
    /// What was measured, which need not be what the machine does now.
    pub measured: Machine,
    /// The tokens before the text.
    pub context: usize,
    /// How far the times that the policy sees stray from the true ones. A few are stalls, too.
    pub noise: f64,
    pub seed: u64,
    /// The runs that share the steps. Each reads its own part of the text, and they stop when the first is through.
    pub runs: usize,
}

impl<'a> Trial<'a> {
    pub fn new(text: &'a Text, machine: Machine) -> Self {
        Self { text, machine, measured: machine, context: 0, noise: 0.05, seed: 0, runs: 1 }
    }

    pub fn auto(&self, chain: bool) -> Run {
        self.run(Shape { budget: 63, chain }, Some(Profile::default()))
    }

    pub fn plain(&self) -> f64 {
        self.text.0.len() as f64 * (self.machine.step)(self.runs) / self.runs as f64
    }

    /// The budget and time of the fastest among plain decoding and the fixed trees and chains.
    pub fn best_fixed(&self, chains_only: bool) -> (usize, f64) {
        let budgets = [1, 2, 3, 4, 5, 7, 11, 15, 23, 31, 47, 63].into_iter();
        let shapes = budgets.flat_map(|budget| [true, false].map(|chain| Shape { budget, chain }));
        let shapes = shapes.filter(|shape| if shape.chain { shape.budget <= BLOCK } else { !chains_only });
        let times = shapes.map(|shape| (shape.budget, self.run(shape, None).milliseconds));
        times.chain([(0, self.plain())]).min_by(|left, right| left.1.total_cmp(&right.1)).unwrap()
    }

    fn run(&self, shape: Shape, profile: Option<Profile>) -> Run {
        let (Self { text, machine, .. }, mut rng) = (self, StdRng::seed_from_u64(self.seed));
        let mut seen = |milliseconds: f64| {
            let stall = if rng.random_bool(0.02) { 3.0 } else { 1.0 };
            Duration::from_secs_f64(milliseconds / 1e3 * stall * (1.0 + self.noise * rng.random_range(-1.7..1.7)))
        };
        let (context, by_level) = (self.context, machine.further_pass.is_some());
        let mut draft = MadeUpDraft { text, context, by_level, members: Vec::new() };
        let (mut policy, mut devices) = (Policy::new(self.measured.costs(), None), Devices::new(Vec::new(), &[]));
        let (mut run, share, mut tokens) = (Run::default(), text.0.len() / self.runs, 0);
        let mut runs =
            Vec::from_iter((0..self.runs).map(|index| (index * share, DraftState::default(), Rules::default())));
        while runs.iter().zip(1..).all(|(own, parts)| own.0 < parts * share) {
            let guessers = runs.iter_mut().map(|(start, state, rules)| {
                let anchor =
                    Anchor { place: Place::default(), token: 0, start: context + *start, rule: Rule::Greedy, shape };
                Guesser { anchor, state, lookup: None, rules, ending: Ending::NEVER, profile, member: None }
            });
            let (devices, clock, guessers) = (&mut devices, &mut Clock::start(), guessers.collect());
            let mut drafter = Drafter { devices, draft: Some(&mut draft), clock, rows: MAX_ROWS, guessers };
            let (proposals, cost) = drafter.propose(&mut policy).unwrap();
            run.steps.push((runs[0].0, cost.as_ref().map(|_| proposals[0].growth.tree.size() - 1)));
            let (mut walks, mut rows) = (Vec::new(), 0);
            for ((start, ..), proposal) in runs.iter_mut().zip(&proposals) {
                let tree = &proposal.growth.tree;
                let said =
                    |node: usize| text.0.get(*start + tree.depth(node)).map_or(UNFORESEEN, |position| position.1);
                let path = std::iter::successors(Some(0), |&node| tree.child(node, said(node)));
                let walked = Vec::from_iter(path.map(|node| (node, said(node))));
                walks.push(proposal.walk(Some(&draft), &walked));
                run.siblings += tree.tokens().iter().filter(|&&rank| rank > 0).count();
                (*start, tokens, rows) = (*start + walked.len(), tokens + walked.len(), rows + tree.size());
            }
            let (verifying, first) = ((machine.step)(rows), machine.first_pass * machine.further_units(&[self.runs]));
            let further = cost
                .as_ref()
                .map_or(0.0, |cost| machine.further_units(&cost.passes) * machine.further_pass.unwrap_or(0.0));
            run.milliseconds += verifying + if cost.is_some() { first + further } else { 0.0 };
            if profile.is_some() {
                let cost = cost.map(|cost| DraftCost { first: seen(first), further: seen(further), ..cost });
                policy.learn((rows, seen(verifying)), cost.as_ref(), &walks);
            }
        }
        Run { milliseconds: run.milliseconds * text.0.len() as f64 / tokens.min(text.0.len()) as f64, ..run }
    }
}
