//! A made-up draft, target and clock, around the real builder and policy.

use std::time::Duration;

use anyhow::Result;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Costs, Curve, Experience, LADDER, Policy};
use crate::backend::Rule;
use crate::decode::{Clock, Drafter, Effort, Sizing};
use crate::draft::{Anchor, Candidate, DraftNode, Ending, Frontier, Proposer, Shape};
use crate::model::Devices;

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

    fn further(&self, passes: &[usize]) -> f64 {
        let units: f64 = passes.iter().map(|&rows| (self.step)(rows) / (self.step)(1)).sum();
        units * self.further_pass.unwrap_or(0.0)
    }
}

struct Guesser<'a> {
    text: &'a Text,
    context: usize,
    by_level: bool,
    start: usize,
    /// For each draft node that has been looked at, its depth and where its candidates lead.
    draft_nodes: Vec<(usize, [Option<DraftNode>; SIBLINGS])>,
}

impl Proposer for Guesser<'_> {
    fn begin(&mut self, _: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        let known = if self.by_level { 1 } else { BLOCK };
        let draft_node = |depth: usize| (depth, [Some(DraftNode(depth + 1)).filter(|_| !self.by_level); SIBLINGS]);
        (self.start, self.draft_nodes) = (anchor.start - self.context, (0..known).map(draft_node).collect());
        Ok(DraftNode(0))
    }

    fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
        let position = self.draft_nodes.get(draft_node.0).and_then(|(depth, _)| self.text.0.get(self.start + depth));
        position.map_or(&[], |(candidates, _)| candidates)
    }

    fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode> {
        self.draft_nodes[draft_node.0].1[rank]
    }

    fn pays_to_explore(&self) -> bool {
        self.by_level
    }

    fn explore(&mut self, _: &mut Devices, frontier: &Frontier) -> Result<bool> {
        let before = self.draft_nodes.len();
        for leaf in frontier.nodes.iter().filter(|leaf| 0.8 * leaf.probability >= frontier.threshold) {
            self.draft_nodes[leaf.parent.0].1[leaf.token as usize] = Some(DraftNode(self.draft_nodes.len()));
            self.draft_nodes.push((self.draft_nodes[leaf.parent.0].0 + 1, [None; SIBLINGS]));
        }
        Ok(self.draft_nodes.len() > before)
    }
}

#[derive(Default)]
pub struct Run {
    pub milliseconds: f64,
    /// For each step, its position and its tree's nodes, if the draft ran.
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
}

impl<'a> Trial<'a> {
    pub fn new(text: &'a Text, machine: Machine) -> Self {
        Self { text, machine, measured: machine, context: 0, noise: 0.05, seed: 0 }
    }

    pub fn auto(&self, chain: bool) -> Run {
        self.run(Shape { budget: 63, chain }, Some(Policy::new(&self.measured.costs(), Experience::NONE)))
    }

    pub fn plain(&self) -> f64 {
        self.text.0.len() as f64 * (self.machine.step)(1)
    }

    /// The budget and time of the fastest among plain decoding and the fixed trees and chains.
    pub fn best_fixed(&self, chains_only: bool) -> (usize, f64) {
        let budgets = [1, 2, 3, 4, 5, 7, 11, 15, 23, 31, 47, 63].into_iter();
        let shapes = budgets.flat_map(|budget| [true, false].map(|chain| Shape { budget, chain }));
        let shapes = shapes.filter(|shape| if shape.chain { shape.budget <= BLOCK } else { !chains_only });
        let times = shapes.map(|shape| (shape.budget, self.run(shape, None).milliseconds));
        times.chain([(0, self.plain())]).min_by(|left, right| left.1.total_cmp(&right.1)).unwrap()
    }

    fn run(&self, shape: Shape, mut policy: Option<Policy>) -> Run {
        let (Self { text, machine, .. }, mut rng) = (self, StdRng::seed_from_u64(self.seed));
        let mut seen = |milliseconds: f64| {
            let stall = if rng.random_bool(0.02) { 3.0 } else { 1.0 };
            Duration::from_secs_f64(milliseconds / 1e3 * stall * (1.0 + self.noise * rng.random_range(-1.7..1.7)))
        };
        let mut guesser = Guesser {
            text,
            context: self.context,
            by_level: machine.further_pass.is_some(),
            start: 0,
            draft_nodes: Vec::new(),
        };
        let (backlog, rules, mut devices) = (&mut Vec::new(), &mut Default::default(), Devices::new(Vec::new(), &[]));
        let mut drafter = Drafter { proposer: Some(&mut guesser), backlog, lookup: None, rules, ending: Ending::NEVER };
        let (mut run, mut start) = (Run::default(), 0);
        while start < text.0.len() {
            let anchor = Anchor { token: 0, start: self.context + start, rule: Rule::Greedy, shape, long_block: false };
            let sizing = policy.as_mut().map(|own| own as _);
            let proposal = drafter.propose(&mut devices, anchor, sizing, &mut Clock::start()).unwrap();
            if let (Some(policy), None) = (&mut policy, &proposal.effort) {
                policy.learn_undrafted((1, seen((machine.step)(1))), 1);
                run.milliseconds += (machine.step)(1);
                run.steps.push((start, None));
                start += 1;
                continue;
            }
            let (tree, passes) = (&proposal.growth.tree, proposal.effort.clone().unwrap().passes);
            let said = |node: usize| text.0.get(start + tree.depth(node)).map_or(UNFORESEEN, |position| position.1);
            let path: Vec<usize> = std::iter::successors(Some(0), |&node| tree.child(node, said(node))).collect();
            let (verifying, further) = ((machine.step)(tree.size()), machine.further(&passes));
            if let Some(policy) = &mut policy {
                let effort =
                    Effort { first: seen(machine.first_pass), further: seen(further), passes, ..Effort::default() };
                let mut walk = path.iter().map(|&node| {
                    (proposal.candidates(drafter.proposer.as_deref().map(|own| own as _), node), said(node))
                });
                policy.learn((tree.size(), seen(verifying)), &effort, &mut walk);
            }
            run.milliseconds += verifying + machine.first_pass + further;
            run.steps.push((start, Some(tree.size() - 1)));
            run.siblings += tree.tokens().iter().filter(|&&rank| rank > 0).count();
            start += path.len();
        }
        run
    }
}
