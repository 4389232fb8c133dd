//! The trees that a draft which guesses one token at a time runs for itself, one frontier per pass.

use super::candidates::{Candidate, Candidates, DraftNode, candidates_of};
use super::forest::Frontier;
use super::model::{Anchor, DraftState, Room};
use crate::backend::{Choice, Commit, Pass, Place, Rows, Selection, Sequence};
use crate::tree::{MAX_NODES, Tree};

/// The probability that we expect of a draft node's best candidate, before looking.
const LIKELY_BEST: f32 = 0.8;
/// A tree of more rows than this explores only an eighth of its free nodes in a pass, but at least so many leaves.
const WIDE_ROWS: usize = 64;
const FEWEST_LEAVES: usize = 4;

/// One member's tree. A draft node is a node of it, and those that have no candidates have yet to be run.
pub struct Exploration {
    pub tree: Tree,
    candidates: Vec<Vec<Candidate>>,
    /// The nodes that came from lookup's runs.
    in_runs: Vec<usize>,
    /// The position of the tree's root, and its node for the anchor.
    start: usize,
    anchor_node: usize,
    selection: Selection,
    /// The tree's share of the sequence's nodes.
    log_offset: usize,
    capacity: usize,
    /// Only the children of the nodes from this one on can be explored.
    pub first_parent: usize,
}

impl Exploration {
    /// The first node that has not been run.
    pub fn evaluated(&self) -> usize {
        self.candidates.len()
    }

    /// The pass over the nodes that have not been run, if there are any.
    pub fn pass<'a>(&'a self, place: Place<'a>) -> Option<Pass<'a>> {
        let (Self { tree, log_offset, selection, .. }, first) = (self, self.evaluated());
        let pass = Pass::new(self.start, Rows::Nodes { tree, first });
        (first < tree.size()).then_some(Pass { place, log_offset: *log_offset, selection: *selection, ..pass })
    }

    /// `path` runs down this tree.
    pub fn commit<'a>(&self, place: Place<'a>, path: &'a [usize]) -> Commit<'a> {
        Commit { place, start: self.start, log_offset: self.log_offset, path }
    }

    /// Adds up to `rows` of the promising frontier nodes and their runs.
    fn extend(&mut self, frontier: &Frontier, rows: usize) {
        let end = self.capacity.min(self.tree.size() + rows);
        // The nodes of a wide tree would be used up in two passes, which would leave it three levels deep.
        let most =
            if rows > WIDE_ROWS { FEWEST_LEAVES.max((self.capacity - self.tree.size()) / 8) } else { usize::MAX };
        let leaves = frontier.nodes.iter().take_while(|leaf| leaf.probability * LIKELY_BEST >= frontier.threshold);
        for leaf in leaves.take(most) {
            let tokens = [leaf.token].into_iter().chain(leaf.run.iter().map(|&(token, _)| token));
            let first = self.tree.size();
            tokens.take(end - first).fold(leaf.parent.0, |parent, token| self.tree.push(parent, token));
            self.in_runs.extend(first + 1..self.tree.size());
        }
    }
}

impl Candidates for Exploration {
    fn root(&self) -> DraftNode {
        DraftNode(self.anchor_node)
    }

    fn after(&self, draft_node: DraftNode) -> &[Candidate] {
        &self.candidates[draft_node.0]
    }

    fn follow(&self, draft_node: DraftNode, token: u32, _: Option<usize>) -> Option<DraftNode> {
        self.tree.child(draft_node.0, token).map(DraftNode)
    }

    fn can_explore(&self, parent: DraftNode) -> bool {
        parent.0 >= self.first_parent
    }

    fn was_led_to(&self, draft_node: DraftNode) -> bool {
        self.in_runs.contains(&draft_node.0)
    }
}

/// The trees of all members of the latest step.
pub struct Explorations {
    pub members: Vec<Exploration>,
    pub sequence: Sequence,
    /// The most nodes in one pass: of all members, and of one.
    rows: usize,
    member_rows: usize,
    target_vocabulary: usize,
}

impl Explorations {
    pub fn new(Room { context, budget, slots, rows, kv_type, .. }: Room, target_vocabulary: usize) -> Self {
        // Some explored nodes are later pushed out of the target's tree by better ones.
        let tree_nodes = (2 * budget + 2).min(MAX_NODES);
        let sequence = Sequence { context, tree_nodes, forest_nodes: (2 * rows).min(slots * tree_nodes), kv_type };
        Self { members: Vec::new(), sequence, rows, member_rows: budget + 1, target_vocabulary }
    }

    /// Starts each member's tree as a chain of its pending tokens and its anchor.
    pub fn begin(&mut self, anchors: &[(Anchor<'_>, &DraftState)]) {
        let chains: usize = anchors.iter().map(|(_, state)| state.pending.len() + 1).sum();
        let (share, mut log_offset) = ((self.sequence.forest_nodes - chains) / anchors.len(), 0);
        self.members.clear();
        for (anchor, DraftState { pending, .. }) in anchors {
            let mut tokens = pending.iter().copied().chain([anchor.token]);
            let mut tree = Tree::new(tokens.next().expect("there is the anchor"));
            for (parent, token) in tokens.enumerate() {
                tree.push(parent, token);
            }
            let capacity = self.sequence.tree_nodes.min(tree.size() + share);
            self.members.push(Exploration {
                tree,
                candidates: Vec::new(),
                in_runs: Vec::new(),
                start: anchor.start - pending.len(),
                anchor_node: pending.len(),
                selection: Selection { rule: anchor.rule, top: anchor.shape.siblings(), lead: 1 },
                log_offset,
                capacity,
                first_parent: 0,
            });
            log_offset += capacity;
        }
    }

    /// Adds the promising nodes of each member's frontier. False if there are none.
    pub fn extend(&mut self, frontiers: &[(Place<'_>, &Frontier)]) -> bool {
        let growing = frontiers.iter().filter(|(_, frontier)| !frontier.nodes.is_empty()).count();
        let rows = self.member_rows.min(self.rows / growing.max(1));
        self.members.iter_mut().zip(frontiers).for_each(|(member, (_, frontier))| member.extend(frontier, rows));
        self.members.iter().any(|member| member.evaluated() < member.tree.size())
    }

    /// The passes over the nodes that have not been run, given each member's place.
    pub fn passes<'a>(&'a self, places: impl Iterator<Item = Place<'a>>) -> Vec<Pass<'a>> {
        self.members.iter().zip(places).filter_map(|(member, place)| member.pass(place)).collect()
    }

    /// Takes the choices that those passes gave.
    pub fn learn(&mut self, choices: Vec<Choice>) {
        let mut candidates = choices.into_iter().map(|choice| candidates_of(choice, self.target_vocabulary));
        for member in &mut self.members {
            member.candidates.extend(candidates.by_ref().take(member.tree.size() - member.evaluated()));
        }
    }
}
