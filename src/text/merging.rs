//! SentencePiece's loop: join the best pair of neighbours until none is left.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

struct Link<Symbol> {
    /// `None` once it has been joined to its left neighbour.
    symbol: Option<Symbol>,
    previous: Option<usize>,
    next: usize,
}

/// `join` gives the rank of a pair and the symbol that it becomes. The lowest rank goes first, and the leftmost on ties.
pub(super) fn merge<Symbol: Copy + Ord>(
    symbols: impl Iterator<Item = Symbol>,
    join: impl Fn(Symbol, Symbol) -> Option<(u32, Symbol)>,
) -> impl Iterator<Item = Symbol> {
    let link = |(at, symbol): (usize, _)| Link { symbol: Some(symbol), previous: at.checked_sub(1), next: at + 1 };
    let mut links: Vec<_> = symbols.enumerate().map(link).collect();
    let pair_at = |links: &[Link<Symbol>], left: usize| {
        let (rank, joined) = join(links[left].symbol?, links.get(links[left].next)?.symbol?)?;
        Some(Reverse((rank, left, joined)))
    };
    let mut pairs: BinaryHeap<_> = (0..links.len()).filter_map(|left| pair_at(&links, left)).collect();
    while let Some(pair @ Reverse((_, left, joined))) = pairs.pop() {
        // An entry is stale if either of its symbols has been joined to another since.
        if pair_at(&links, left) != Some(pair) {
            continue;
        }
        let right = links[left].next;
        let after = links[right].next;
        links[right].symbol = None;
        (links[left].symbol, links[left].next) = (Some(joined), after);
        if let Some(after) = links.get_mut(after) {
            after.previous = Some(left);
        }
        pairs.extend(links[left].previous.into_iter().chain([left]).filter_map(|left| pair_at(&links, left)));
    }
    links.into_iter().filter_map(|link| link.symbol)
}
