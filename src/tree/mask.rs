//! Which nodes each row of a pass may see.

use super::Tree;

/// For each row, the node that it sees at each depth: its ancestors, then itself.
///
/// Listing nodes by depth, and not as bits, lets attention put each key where plain decoding would have it.
/// Readers take the stride from here and from nowhere else.
pub struct Mask {
    cells: Vec<u8>,
    stride: usize,
}

impl Mask {
    /// The mask of a pass whose rows are the nodes from `first` on. Cells beyond a row's depth name the root.
    pub fn new(tree: &Tree, first: usize) -> Self {
        let nodes = first..tree.size();
        let stride = nodes.clone().map(|node| tree.depth(node) + 1).max().unwrap_or(1);
        let mut cells = vec![0; nodes.len() * stride];
        for (row, node) in cells.chunks_exact_mut(stride).zip(nodes) {
            for seen in tree.path(node) {
                row[tree.depth(seen)] = seen as u8;
            }
        }
        Self { cells, stride }
    }

    /// The node that `row` sees at `depth`, which is at most the row's own.
    pub fn node(&self, row: usize, depth: usize) -> usize {
        self.cells[row * self.stride + depth].into()
    }

    pub fn cells(&self) -> &[u8] {
        &self.cells
    }

    pub fn stride(&self) -> usize {
        self.stride
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng, rngs::StdRng};

    use super::*;

    #[test]
    fn each_row_sees_its_own_line_of_parents() {
        let mut rng = StdRng::seed_from_u64(1);
        for _ in 0..200 {
            let tree = Tree::random(rng.random_range(1..=256), rng.random_range(1..20), &mut rng);
            let first = rng.random_range(0..tree.size());
            let mask = Mask::new(&tree, first);
            assert_eq!(mask.cells().len(), (tree.size() - first) * mask.stride());
            for (row, node) in (first..tree.size()).enumerate() {
                assert_eq!(mask.node(row, tree.depth(node)), node);
                for depth in 1..=tree.depth(node) {
                    assert_eq!(tree.parent(mask.node(row, depth)), Some(mask.node(row, depth - 1)));
                }
            }
        }
    }
}
