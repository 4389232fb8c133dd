//! A draft for checks. It knows the answer, and is right or wrong on cue, so that any path of any tree can be forced.

use std::iter::{Cycle, Peekable};
use std::str::FromStr;
use std::vec;

use anyhow::Result;
use rand::{Rng, SeedableRng, rngs::StdRng};

use super::{Anchor, Candidate, DraftNode, Proposer, Sources, Trusting, grow};
use crate::constraint::Rules;
use crate::model::Devices;
use crate::tree::{MAX_NODES, Tree};

/// What happens in one step.
#[derive(Clone, Copy, Debug)]
enum Cue {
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
struct TreeSpec {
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

pub struct Scripted {
    cues: Peekable<Cycle<vec::IntoIter<Cue>>>,
    /// The prompt and its plain continuation.
    text: Vec<u32>,
    vocabulary: usize,
    /// Runs as usual and is ignored, so that a scripted step takes the time of a real one.
    real_draft: Option<Box<dyn Proposer>>,
    /// Whether this step is the wrapped draft's after all.
    stands_in: bool,
    /// For each draft node, its candidates and where they lead.
    candidates: Vec<Vec<Candidate>>,
    children: Vec<Vec<DraftNode>>,
}

impl Scripted {
    pub fn new(script: &Script, text: Vec<u32>, vocabulary: usize, real_draft: Option<Box<dyn Proposer>>) -> Self {
        Self {
            cues: script.0.clone().into_iter().cycle().peekable(),
            text,
            vocabulary,
            real_draft,
            stands_in: false,
            candidates: Vec::new(),
            children: Vec::new(),
        }
    }

    /// Takes the script off a proposer, if it has one.
    pub fn unwrap(mut proposer: Box<dyn Proposer>) -> Option<Box<dyn Proposer>> {
        proposer.wrapped().map(Option::take).unwrap_or(Some(proposer))
    }

    fn stand_in(&self) -> Option<&dyn Proposer> {
        self.real_draft.as_deref().filter(|_| self.stands_in)
    }

    fn add(&mut self, parent: DraftNode, token: usize, score: f32) -> DraftNode {
        let draft_node = DraftNode(self.candidates.len());
        self.candidates[parent.0].push(((token % self.vocabulary) as u32, score));
        self.children[parent.0].push(draft_node);
        self.candidates.push(Vec::new());
        self.children.push(Vec::new());
        draft_node
    }

    fn lay_out(&mut self, cue: TreeSpec, anchor: Anchor) {
        let mut rng = StdRng::seed_from_u64(anchor.start as u64);
        let (mut spine, mut wrong) = (DraftNode(0), Vec::new());
        for depth in 1..=cue.depth {
            let answer = self.text.get(anchor.start + depth).map_or(0, |&token| token as usize);
            // Equal scores keep the order of the candidates, and let a small budget cut the deepest levels.
            let decoy = answer + rng.random_range(1..self.vocabulary.saturating_sub(MAX_NODES).max(2));
            wrong.extend((1..cue.siblings).map(|sibling| self.add(spine, decoy + sibling, 0.0)));
            spine = self.add(spine, if depth <= cue.right { answer } else { decoy }, 0.0);
        }
        while cue.fill && !wrong.is_empty() && self.candidates.len() <= anchor.shape.budget {
            let parent = wrong[rng.random_range(0..wrong.len())];
            wrong.push(self.add(parent, anchor.start + self.candidates.len(), 0.0));
        }
    }
}

impl Proposer for Scripted {
    fn reset(&mut self, devices: &mut Devices) -> Result<()> {
        self.real_draft.as_mut().map_or(Ok(()), |real| real.reset(devices))
    }

    fn prefill(&mut self, devices: &mut Devices, start: usize, tokens: &[u32]) -> Result<()> {
        self.real_draft.as_mut().map_or(Ok(()), |real| real.prefill(devices, start, tokens))
    }

    fn set_aside(&mut self, devices: &mut Devices, path: &[usize]) -> Result<()> {
        self.real_draft.as_mut().map_or(Ok(()), |real| real.set_aside(devices, path))
    }

    fn wrapped(&mut self) -> Option<&mut Option<Box<dyn Proposer>>> {
        Some(&mut self.real_draft)
    }

    fn sits_out(&mut self) -> bool {
        self.cues.next_if(|cue| matches!(cue, Cue::Plain)).is_some()
    }

    fn begin(&mut self, devices: &mut Devices, anchor: Anchor) -> Result<DraftNode> {
        let mut root = DraftNode(0);
        if let Some(real) = &mut self.real_draft {
            root = real.begin(devices, anchor)?;
            let frontier = |real: &dyn Proposer| {
                grow(&mut Sources::of(real, root, &mut Rules::default()), anchor.token, anchor.shape, &Trusting)
                    .frontier
            };
            while real.explore(devices, &frontier(&**real))? {}
        }
        let cue = self.cues.next().expect("a script has a cue");
        (self.candidates, self.children) = (vec![Vec::new()], vec![Vec::new()]);
        self.stands_in = matches!(cue, Cue::Draft);
        if let Cue::TreeSpec(spec) = cue {
            self.lay_out(spec, anchor);
        }
        Ok(if self.stands_in { root } else { DraftNode(0) })
    }

    fn candidates(&self, draft_node: DraftNode) -> &[Candidate] {
        self.stand_in().map_or_else(|| &self.candidates[draft_node.0][..], |real| real.candidates(draft_node))
    }

    fn follow(&self, draft_node: DraftNode, rank: usize) -> Option<DraftNode> {
        self.stand_in().map_or_else(|| Some(self.children[draft_node.0][rank]), |real| real.follow(draft_node, rank))
    }

    fn follow_unlisted(&self, draft_node: DraftNode, token: u32) -> Option<DraftNode> {
        self.stand_in()?.follow_unlisted(draft_node, token)
    }

    fn shares_tree(&self) -> bool {
        self.stands_in
    }

    fn commit(&mut self, devices: &mut Devices, start: usize, tree: &Tree, path: &[usize]) -> Result<()> {
        self.real_draft.as_mut().map_or(Ok(()), |real| real.commit(devices, start, tree, path))
    }
}
