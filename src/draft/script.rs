//! A draft for checks. It knows the answer, and is right or wrong on cue, so that any path of any tree can be forced.

use std::str::FromStr;

use rand::{Rng, SeedableRng, rngs::StdRng};

use super::candidates::{Candidate, Candidates, DraftNode};
use crate::tree::MAX_NODES;

/// What happens in one step.
#[derive(Clone, Copy, Debug)]
pub enum Cue {
    /// Written `d`: the loaded draft's own tree.
    Draft,
    /// Written `p`: a plain step, in which the draft does not run.
    Plain,
    TreeSpec(TreeSpec),
}

impl Cue {
    fn parse(text: &str) -> Option<Self> {
        match text {
            "d" => Some(Self::Draft),
            "p" => Some(Self::Plain),
            _ => TreeSpec::parse(text).map(Self::TreeSpec),
        }
    }
}

/// A tree, written `RIGHT/DEPTH`, then `xSIBLINGS` and `+` if wanted.
#[derive(Clone, Copy, Debug)]
pub struct TreeSpec {
    /// The first so many levels of the spine are right.
    right: usize,
    depth: usize,
    /// The nodes on each level. The spine's is the last; the others are wrong.
    siblings: usize,
    /// Whether the rest of the budget hangs at random below the wrong siblings.
    fill: bool,
}

impl TreeSpec {
    fn parse(text: &str) -> Option<Self> {
        let (text, fill) = text.strip_suffix('+').map_or((text, false), |text| (text, true));
        let (text, siblings) = text.split_once('x').unwrap_or((text, "1"));
        let (right, depth) = text.split_once('/')?;
        let [right, depth, siblings] = [right, depth, siblings].map(|number| number.parse::<u8>().map(usize::from));
        let cue = Self { right: right.ok()?, depth: depth.ok()?, siblings: siblings.ok()?, fill };
        (cue.right <= cue.depth && cue.siblings > 0 && cue.depth * cue.siblings < MAX_NODES).then_some(cue)
    }
}

/// Cues for one step after another, separated by commas. They repeat.
#[derive(Clone, Debug)]
pub struct Script(Vec<Cue>);

impl FromStr for Script {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let cues = text.split(',').map(Cue::parse).collect::<Option<_>>();
        cues.map(Self).ok_or("expected cues such as 3/3,0/0,2/4x3,6/12x2+ of at most 255 nodes each")
    }
}

impl Script {
    /// The cue of a step, counted from zero.
    pub fn cue(&self, step: usize) -> Cue {
        self.0[step % self.0.len()]
    }
}

/// For each draft node, its candidates and where they lead.
pub struct ScriptedTree {
    candidates: Vec<Vec<Candidate>>,
    children: Vec<Vec<DraftNode>>,
    vocabulary: usize,
}

impl ScriptedTree {
    fn add(&mut self, parent: DraftNode, token: usize) -> DraftNode {
        let draft_node = DraftNode(self.candidates.len());
        // Equal scores keep the order of the candidates, and let a small budget cut the deepest levels.
        self.candidates[parent.0].push(((token % self.vocabulary) as u32, 0.0));
        self.children[parent.0].push(draft_node);
        self.candidates.push(Vec::new());
        self.children.push(Vec::new());
        draft_node
    }
}

impl Candidates for ScriptedTree {
    fn after(&self, draft_node: DraftNode) -> &[Candidate] {
        &self.candidates[draft_node.0]
    }

    fn follow(&self, draft_node: DraftNode, _: u32, rank: Option<usize>) -> Option<DraftNode> {
        Some(self.children[draft_node.0][rank?])
    }
}

impl TreeSpec {
    /// The tree of a step whose anchor is at `start`. `text` is the prompt and its plain continuation.
    pub fn lay_out(self, start: usize, budget: usize, text: &[u32], vocabulary: usize) -> ScriptedTree {
        let mut tree = ScriptedTree { candidates: vec![Vec::new()], children: vec![Vec::new()], vocabulary };
        let mut rng = StdRng::seed_from_u64(start as u64);
        let (mut spine, mut wrong) = (DraftNode(0), Vec::new());
        for depth in 1..=self.depth {
            let answer = text.get(start + depth).map_or(0, |&token| token as usize);
            let decoy = answer + rng.random_range(1..vocabulary.saturating_sub(MAX_NODES).max(2));
            wrong.extend((1..self.siblings).map(|sibling| tree.add(spine, decoy + sibling)));
            spine = tree.add(spine, if depth <= self.right { answer } else { decoy });
        }
        while self.fill && !wrong.is_empty() && tree.candidates.len() <= budget {
            let parent = wrong[rng.random_range(0..wrong.len())];
            wrong.push(tree.add(parent, start + tree.candidates.len()));
        }
        tree
    }
}
