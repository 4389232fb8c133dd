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
    route_through(tree, &Vec::from_iter(first..tree.size()), true)
}

/// Shares those nodes among at most `most` routes of about equal length, each from the committed state. Without a spare
/// no step saves, and a restore goes back to the committed state.
pub fn parallel_routes(tree: &Tree, first: usize, most: usize, has_spare: bool) -> Vec<Vec<Step>> {
    let whole = route_through(tree, &Vec::from_iter(first..tree.size()), has_spare);
    // Each route is a stretch of the whole one, after the ancestors of that stretch's first node.
    let cut = |longest: usize| {
        let (mut stretches, mut length) = (Vec::<Vec<usize>>::new(), longest);
        for step in &whole {
            length += 1;
            if step.output {
                if length > longest {
                    stretches.push(Vec::new());
                    length = tree.depth(step.node) + 1;
                }
                stretches.last_mut().expect("the first output starts a stretch").push(step.node);
            }
        }
        stretches
    };
    let deepest = (first..tree.size()).max_by_key(|&node| tree.depth(node)).unwrap_or(0);
    let limits = Vec::from_iter(tree.depth(deepest) + 1..=whole.len());
    let stretches = cut(limits[limits.partition_point(|&longest| cut(longest).len() > most)]);
    stretches.iter().map(|nodes| route_through(tree, nodes, has_spare)).collect()
}

fn route_through(tree: &Tree, nodes: &[usize], has_spare: bool) -> Vec<Step> {
    let mut wanted = vec![false; tree.size()];
    nodes.iter().for_each(|&node| wanted[node] = true);
    // Only the wanted nodes and their ancestors are visited.
    let mut weights: Vec<usize> = wanted.iter().map(|&wanted| usize::from(wanted)).collect();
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
    let mut router = Router { children: &children, wanted, steps: Vec::new(), since_save: Vec::new(), restore: false };
    router.descend(0, has_spare);
    router.steps
}

struct Router<'a> {
    children: &'a [Vec<usize>],
    wanted: Vec<bool>,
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
        self.push(Step { output: self.wanted[node], advance, save, ..Step::replay(node) });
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
            let (most, has_spare) = (rng.random_range(1..5), rng.random());
            let parallel = parallel_routes(&tree, first, most, has_spare);
            assert!(parallel.len() <= most && parallel.iter().flatten().all(|step| has_spare || !step.save));
            for routes in [vec![route(&tree, first)], parallel] {
                let mut outputs: Vec<_> = routes.iter().flat_map(|steps| follow(&tree, steps)).collect();
                outputs.sort_unstable();
                assert_eq!(outputs, (first..tree.size()).collect::<Vec<_>>());
            }
        }
    }

    /// Returns the nodes that were output. A state is modelled as the list of updates that made it.
    fn follow(tree: &Tree, steps: &[Step]) -> Vec<usize> {
        let (mut state, mut spare, mut outputs) = (Vec::new(), Vec::new(), Vec::new());
        for step in steps {
            if step.restore {
                state.clone_from(&spare);
            }
            assert_eq!([&state[..], &[step.node]].concat(), tree.path(step.node));
            outputs.extend(step.output.then_some(step.node));
            state.extend(step.advance.then_some(step.node));
            if step.save {
                spare.clone_from(&state);
            }
        }
        outputs
    }

    #[test]
    fn siblings_are_shared_evenly_and_a_chain_is_not_cut() {
        let (mut star, mut chain) = (Tree::new(0), Tree::new(0));
        for node in 1..31 {
            star.push(0, node as u32);
            chain.push(node - 1, 0);
        }
        let lengths = |tree| parallel_routes(tree, 0, 3, true).iter().map(Vec::len).collect::<Vec<_>>();
        assert_eq!(lengths(&star), [11, 11, 11]);
        assert_eq!(lengths(&chain), [31]);
    }
}
