//! A tree's routes through a recurrent layer, as `kernels/delta_tree.cu` reads them.

use std::ops::RangeInclusive;

use super::extent::Extent;
use super::variant::Variant;
use crate::backend::{Blueprint, CONV_TAPS, Op, Program, ProgramKind};
use crate::tree::{MAX_NODES, Step, Tree, parallel_routes};

const HISTORY: usize = CONV_TAPS - 1;
const MOST_ROUTES: usize = 4;
/// With fewer rows of a text, three kernels take longer than one.
const LEAST_WIDE_ROWS: usize = 64;
/// The visits that a batch has room for. The fewest are those of the smallest bucket.
const BATCH_VISITS: RangeInclusive<usize> = 8..=32;
/// Each node is output once, after steps through no more than its ancestors, of which node n has at most n.
const MOST_STEPS: usize = MAX_NODES * (MAX_NODES + 1) / 2;
/// A step adds at most [`CONV_TAPS`] visits, so a full batch of v visits and a heading serves at least ⌊v / 4⌋ steps. That
/// is the most words for a step at v = 11.
const MOST_STEP_WORDS: usize = 6;
/// Room for the routes of any tree: the full batches, and the last one of each route.
pub const ROUTE_BYTES: usize = 4 * (MOST_STEPS * MOST_STEP_WORDS + MOST_ROUTES * (1 + *BATCH_VISITS.end()));
/// The size of `Batch` in `kernels/delta/batch.cuh` without its places, and the size of each of those.
const BATCH_BYTES: usize = 11264;
const PLACE_BYTES: usize = 3616;
/// The size of a place of `delta_walk` in `kernels/delta/wide.cuh`, and the blocks of half a head that share a multiprocessor.
const WIDE_PLACE_BYTES: usize = 1824;
const WIDE_BLOCKS: usize = 3;
/// What the driver adds to each block's shared memory.
const RESERVED_BYTES: usize = 1024;

/// How the trees of one program and extent are walked. No result depends on it.
#[derive(Clone, Copy)]
pub struct Routing {
    pub routes: usize,
    /// The most visits in a batch.
    pub batch_visits: usize,
    /// Whether the walk keeps a spare state, and whether a kernel of its own convolves the nodes.
    pub has_spare: bool,
    pub is_wide: bool,
}

impl Routing {
    /// `None` for a program that takes no trees through a recurrent layer.
    pub fn of(
        blueprint: &Blueprint,
        program: &Program,
        extent: Extent,
        variant: &Variant,
        multiprocessors: usize,
    ) -> Option<Self> {
        let heads = program.ops.iter().find_map(|op| match op {
            Op::DeltaNet(layer) if program.kind == ProgramKind::Tree => Some(blueprint[layer.state].value_heads),
            _ => None,
        })?;
        let (has_spare, is_wide) = (extent.widest > *BATCH_VISITS.start(), extent.widest >= LEAST_WIDE_ROWS);
        // More routes than this would run one after another.
        let resident_heads = if is_wide { WIDE_BLOCKS * multiprocessors / 2 } else { multiprocessors };
        let routes = (resident_heads / (heads * extent.members)).clamp(1, MOST_ROUTES);
        let room = if is_wide {
            (variant.shared_bytes / WIDE_BLOCKS - RESERVED_BYTES) / WIDE_PLACE_BYTES
        } else {
            (variant.shared_bytes - BATCH_BYTES) / PLACE_BYTES
        };
        let batch_visits = room.min(extent.widest).clamp(*BATCH_VISITS.start(), *BATCH_VISITS.end());
        Some(Self { routes, batch_visits, has_spare, is_wide })
    }

    pub fn shared_bytes(self) -> usize {
        if self.is_wide { self.batch_visits * WIDE_PLACE_BYTES } else { BATCH_BYTES + self.batch_visits * PLACE_BYTES }
    }

    /// Batches of equal length, starting with the first of each route.
    pub fn encode(self, tree: &Tree, first: usize) -> Vec<u32> {
        let stride = 1 + self.batch_visits;
        let mut words = vec![0; self.routes * stride];
        for (mut batch, steps) in parallel_routes(tree, first, self.routes, self.has_spare).into_iter().enumerate() {
            let mut visits = Vec::new();
            for step in steps {
                let before = visits.len();
                self.add_visit(&mut visits, tree, step);
                if visits.len() > self.batch_visits {
                    let next = words.len() / stride;
                    words.resize(words.len() + stride, 0);
                    write_batch(&mut words[batch * stride..], &visits[..before], next);
                    (batch, visits) = (next, Vec::new());
                    self.add_visit(&mut visits, tree, step);
                }
            }
            write_batch(&mut words[batch * stride..], &visits, 0);
        }
        words
    }

    fn add_visit(self, visits: &mut Vec<u32>, tree: &Tree, step: Step) {
        let flags = [step.restore, step.output, step.advance, step.save].into_iter().zip(8..);
        let bits = flags.fold(step.node as u32, |bits, (flag, bit)| bits | u32::from(flag) << bit);
        let taps = if self.is_wide { 0 } else { add_ancestors(visits, tree, step.node) };
        visits.push(bits | taps);
    }
}

fn write_batch(words: &mut [u32], visits: &[u32], next: usize) {
    words[0] = (visits.len() | next << 8) as u32;
    words[1..][..visits.len()].copy_from_slice(visits);
}

/// The node convolves over its ancestors, so those that the batch lacks are added first, as visits that do nothing.
/// Returns the bits of a visit that name their places.
fn add_ancestors(visits: &mut Vec<u32>, tree: &Tree, node: usize) -> u32 {
    let (mut ancestor, mut history, mut bits) = (Some(node), HISTORY, 0);
    for tap in (0..HISTORY).rev() {
        ancestor = ancestor.and_then(|node| tree.parent(node));
        let place = if let Some(node) = ancestor {
            let known = visits.iter().position(|visit| visit & 255 == node as u32);
            HISTORY
                + known.unwrap_or_else(|| {
                    visits.push(node as u32);
                    visits.len() - 1
                })
        } else {
            history -= 1;
            history
        };
        bits |= (place as u32) << (12 + 6 * tap);
    }
    bits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_size_of_batch_takes_more_words_for_a_step_than_the_bound() {
        assert_eq!(BATCH_VISITS.map(|visits| (1 + visits).div_ceil(visits / CONV_TAPS)).max(), Some(MOST_STEP_WORDS));
    }

    /// Two chains from the root, each of which ends in branches of two nodes.
    #[test]
    fn the_routes_of_the_worst_trees_fit() {
        for (chain, routes) in (1..120).flat_map(|chain| (1..=MOST_ROUTES).map(move |routes| (chain, routes))) {
            let mut tree = Tree::new(0);
            for end in [MAX_NODES / 2, MAX_NODES] {
                let fork = (0..chain).fold(0, |parent, _| tree.push(parent, end as u32));
                while tree.size() + 2 <= end {
                    let branch = tree.push(fork, tree.size() as u32);
                    tree.push(branch, 0);
                }
            }
            for (first, batch_visits, has_spare) in [(0, 14, true), (tree.size() - 8, 8, false)] {
                assert!(
                    4 * Routing { routes, batch_visits, has_spare, is_wide: false }.encode(&tree, first).len()
                        <= ROUTE_BYTES
                );
            }
        }
    }
}
