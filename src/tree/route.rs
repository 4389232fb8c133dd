//! The order in which a recurrent layer visits a tree, with one working state and one spare.
//!
//! A node's output can be had from its parent's state, so a leaf changes nothing. The route follows the spine (the
//! largest child at each fork) and visits the side branches before it moves on, so the spare need only hold the
//! latest fork of the spine. Forks inside a side branch are reached again by replaying from there.

use super::Tree;

/// One visit. The flags apply in the order of the fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Step {
    pub node: usize,
    /// Copy the spare into the working state. From here on the working state is that of the node's parent.
    pub restore: bool,
    /// Write the node's output. False when the node is replayed.
    pub output: bool,
    /// Apply the node's update to the working state.
    pub advance: bool,
    /// Copy the working state into the spare.
    pub save: bool,
}

impl Step {
    pub fn replay(node: usize) -> Self {
        Self { node, restore: false, output: false, advance: true, save: false }
    }
}

/// The steps that give an output for each node from `first` on, starting from the committed state.
pub fn route(tree: &Tree, first: usize) -> Vec<Step> {
    // Only new nodes and their ancestors are visited.
    let mut weights: Vec<usize> = (0..tree.size()).map(|node| usize::from(node >= first)).collect();
    let mut children = vec![Vec::new(); tree.size()];
    for node in (0..tree.size()).rev() {
        if let Some(parent) = tree.parent(node).filter(|_| weights[node] > 0) {
            weights[parent] += weights[node];
            children[parent].push(node);
        }
    }
    for siblings in &mut children {
        siblings.sort_by_key(|&node| weights[node]);
    }
    let mut router = Router { children: &children, first, steps: Vec::new(), since_save: Vec::new(), restore: false };
    router.descend(0, true);
    router.steps
}

struct Router<'a> {
    children: &'a [Vec<usize>],
    first: usize,
    steps: Vec<Step>,
    /// The nodes whose updates lead from the spare to the working state.
    since_save: Vec<usize>,
    /// Whether the next step starts from the spare.
    restore: bool,
}

impl Router<'_> {
    fn descend(&mut self, node: usize, on_spine: bool) {
        let (leaves, branches): (Vec<usize>, Vec<usize>) =
            self.children[node].iter().partition(|&&child| self.children[child].is_empty());
        let save = on_spine && branches.len() > 1;
        let advance = !self.children[node].is_empty();
        self.push(Step { output: node >= self.first, advance, save, ..Step::replay(node) });
        self.since_save.push(node);
        if save {
            self.since_save.clear();
        }
        for leaf in leaves {
            self.push(Step { output: true, advance: false, ..Step::replay(leaf) });
        }
        let fork = self.since_save.clone();
        for (index, &branch) in branches.iter().enumerate() {
            if index > 0 {
                self.restore = true;
                fork.iter().for_each(|&passed| self.push(Step::replay(passed)));
                self.since_save.clone_from(&fork);
            }
            self.descend(branch, on_spine && index + 1 == branches.len());
        }
    }

    fn push(&mut self, step: Step) {
        self.steps.push(Step { restore: std::mem::take(&mut self.restore), ..step });
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn every_new_node_is_output_once_from_its_parents_state() {
        let mut rng = StdRng::seed_from_u64(2);
        for _ in 0..500 {
            let tree = Tree::random(rng.random_range(1..=256), rng.random_range(1..40), &mut rng);
            let first = if rng.random() { 0 } else { rng.random_range(0..tree.size()) };
            // A state is modelled as the list of updates that made it.
            let (mut state, mut spare, mut outputs) = (Vec::new(), None, Vec::new());
            for step in route(&tree, first) {
                if step.restore {
                    state = spare.clone().expect("a restore follows a save");
                }
                assert_eq!([&state[..], &[step.node]].concat(), tree.path(step.node));
                outputs.extend(step.output.then_some(step.node));
                state.extend(step.advance.then_some(step.node));
                if step.save {
                    spare = Some(state.clone());
                }
            }
            outputs.sort_unstable();
            assert_eq!(outputs, (first..tree.size()).collect::<Vec<_>>());
        }
    }
}
