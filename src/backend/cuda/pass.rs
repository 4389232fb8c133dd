//! A pass as the card reads it (`kernels/common/pass.cuh`), and the choices that it writes back.

use bytemuck::Zeroable;

use super::arguments::Pass as Header;
use super::routes::{ROUTE_BYTES, Routing};
use crate::backend::{Choice, Pass, Rows, Rule};
use crate::tree::{MAX_NODES, Mask, Noise};

/// Room for the header, the longest routes and the largest mask.
pub const PASS_BYTES: usize = size_of::<Header>() + ROUTE_BYTES + MAX_NODES * MAX_NODES;

/// `top` is the number of tokens to list, already cut to the vocabulary.
pub fn encode(pass: &Pass<'_>, top: usize, routing: Option<Routing>) -> Vec<u8> {
    let rows = pass.row_count();
    let mut header = Header { start: pass.start as u32, rows: rows as u32, top: top as u32, ..Header::zeroed() };
    for (cell, &source) in header.sources.iter_mut().zip(pass.sources) {
        *cell = source as u16;
    }
    if let Rule::Sample(sampling) | Rule::SharedNoise(sampling) = pass.selection.rule {
        header.rule = if matches!(pass.selection.rule, Rule::Sample(_)) { 1 } else { 2 };
        header.top_k = sampling.top_k.min(i32::MAX as usize) as u32;
        // The kernels multiply by its inverse, which must be finite.
        header.temperature = sampling.temperature.max(1e-30);
        (header.top_p, header.min_p) = (sampling.top_p, sampling.min_p);
        for (row, noise) in header.noise[..rows].iter_mut().enumerate() {
            *noise = Noise::new(sampling.seed, pass.position(row) + pass.selection.lead).0;
        }
    }
    if !pass.given.is_empty() {
        header.rule = 3;
        header.noise.iter_mut().zip(pass.given).for_each(|(cell, &token)| *cell = token.into());
    }
    match pass.rows {
        Rows::Consecutive(_) => assemble(header, &[], &[]),
        Rows::Nodes { tree, first } => {
            for node in 0..tree.size() {
                (header.parents[node], header.depths[node]) =
                    (tree.parent(node).unwrap_or(0) as u8, tree.depth(node) as u8);
            }
            let mask = Mask::new(tree, first);
            (header.is_tree, header.first_node, header.mask_stride) = (1, first as u32, mask.stride() as u32);
            let routes = routing.map_or(Vec::new(), |routing| routing.encode(tree, first));
            assemble(header, bytemuck::cast_slice(&routes), mask.cells())
        }
    }
}

/// A commit is a pass whose route is the accepted path.
pub fn encode_commit(start: usize, path: &[usize]) -> Vec<u8> {
    let steps: Vec<_> = path.iter().map(|&node| node as u16).collect();
    assemble(Header { start: start as u32, ..Header::zeroed() }, &steps, &[])
}

fn assemble(mut header: Header, steps: &[u16], mask: &[u8]) -> Vec<u8> {
    header.step_count = steps.len() as u32;
    let mut bytes = bytemuck::bytes_of(&header).to_vec();
    bytes.extend(bytemuck::cast_slice::<_, u8>(steps));
    bytes.extend(mask);
    assert!(bytes.len() <= PASS_BYTES);
    bytes
}

/// Words in one row of what `choose` in `kernels/select.cu` writes.
pub fn choice_words(top: usize) -> usize {
    6 + 2 * top
}

pub fn decode_choice(words: &[u32]) -> Choice {
    let [lowest, highest, log_sum] = [words[2], words[3], words[4]].map(f32::from_bits);
    let logprob = |logit| f32::from_bits(logit) - highest - log_sum;
    Choice {
        token: words[0],
        logprob: logprob(words[1]),
        top: words[6..].as_chunks().0.iter().map(|&[token, logit]| (token, logprob(logit))).collect(),
        range: highest.is_finite().then_some((lowest, highest)),
    }
}
