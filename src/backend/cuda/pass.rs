//! A batch as the card reads it (`kernels/common/pass.cuh`), and the choices that it writes back.

use bytemuck::{Zeroable, bytes_of, cast_slice};

use super::arguments::{Member, Pass as Header};
use super::routes::{ROUTE_BYTES, Routing};
use crate::backend::{
    Blueprint, Choice, Commit, MAX_ROWS, Pass, Place, Rows, Rule, SequenceId, batch_rows, with_first_rows,
};
use crate::tree::{MAX_NODES, Mask, Noise};

/// The tokens in a chunk of the delta rule. Mirrors `TOKENS` in `kernels/delta_chunks.cu`.
pub const CHUNK_TOKENS: usize = 32;

/// Room for the header, every member with its lists, the longest routes and the largest masks.
pub fn pass_bytes(blueprint: &Blueprint) -> usize {
    // Its depths and parents, and the last batch of each of its routes.
    const SMALL_LISTS: usize = 2048;
    let pages = (0..blueprint.sequences.len()).map(|sequence| blueprint.pages(SequenceId(sequence))).max().unwrap_or(0);
    let slots = blueprint.capacity.slots;
    // The trees of a draft's forest have at most twice the nodes of the largest single tree.
    let (members, routes) = (slots * (size_of::<Member>() + 4 * pages + SMALL_LISTS), slots.min(2) * ROUTE_BYTES);
    size_of::<Header>() + members + routes + MAX_ROWS * MAX_NODES
}

/// The bytes of a batch, while its members are written one after another.
struct Writer {
    bytes: Vec<u8>,
    /// Where the member that is being written begins.
    member_at: usize,
}

impl Writer {
    /// A launch may have room for more `members` than are written. Those stay zero.
    fn new(members: usize) -> Self {
        Self { bytes: vec![0; size_of::<Header>() + members * size_of::<Member>()], member_at: size_of::<Header>() }
    }

    /// Adds a list of the current member's, and returns where it begins.
    fn list(&mut self, list: &[u8]) -> u32 {
        let at = self.bytes.len().next_multiple_of(4);
        self.bytes.resize(at, 0);
        self.bytes.extend_from_slice(list);
        (at - self.member_at) as u32
    }

    /// A member with only its place and start. Pages that are in their own order need no table.
    fn begin(&mut self, Place { slot, pages }: Place<'_>, start: usize, log_offset: usize) -> Member {
        let pages_at = if pages.iter().copied().eq(0..pages.len() as u32) { 0 } else { self.list(cast_slice(pages)) };
        Member { start: start as u32, slot: slot as u32, log_offset: log_offset as u32, pages_at, ..Member::zeroed() }
    }

    fn end(&mut self, member: Member) {
        self.bytes[self.member_at..][..size_of::<Member>()].copy_from_slice(bytes_of(&member));
        self.member_at += size_of::<Member>();
    }
}

/// `members` is the number that the launches have room for, and `top` the tokens to list for each row.
pub fn encode(batch: &[Pass<'_>], members: usize, top: usize, routing: Option<Routing>) -> Vec<u8> {
    let mut header = Header { rows: batch_rows(batch) as u32, top: top as u32, ..Header::zeroed() };
    let (mut writer, mut first_chunk) = (Writer::new(members), 0);
    for (index, (first_row, pass)) in with_first_rows(batch).enumerate() {
        let (rows, mut member) = (pass.row_count(), writer.begin(pass.place, pass.start, pass.log_offset));
        (member.rows, member.first_row, member.first_chunk) = (rows as u32, first_row as u32, first_chunk as u32);
        first_chunk += rows.div_ceil(CHUNK_TOKENS);
        let listed = first_row.min(MAX_ROWS)..(first_row + rows).min(MAX_ROWS);
        header.owners[listed.clone()].fill(index as u8);
        header.sources[listed.clone()].iter_mut().zip(pass.sources).for_each(|(cell, &source)| *cell = source as u16);
        encode_rule(pass, &mut member, &mut header.noise[listed]);
        if let Rows::Nodes { tree, first } = pass.rows {
            let mask = Mask::new(tree, first);
            (member.first_node, member.mask_stride) = (first as u32, mask.stride() as u32);
            member.depths_at = writer.list(&Vec::from_iter((first..tree.size()).map(|node| tree.depth(node) as u8)));
            member.parents_at =
                writer.list(&Vec::from_iter((0..tree.size()).map(|node| tree.parent(node).unwrap_or(0) as u8)));
            member.mask_at = writer.list(mask.cells());
            member.steps_at = routing.map_or(0, |routing| writer.list(cast_slice(&routing.encode(tree, first))));
        }
        writer.end(member);
    }
    writer.bytes[..size_of::<Header>()].copy_from_slice(bytes_of(&header));
    writer.bytes
}

fn encode_rule(pass: &Pass<'_>, member: &mut Member, noise: &mut [u64]) {
    if let Rule::Sample(sampling) | Rule::SharedNoise(sampling) = pass.selection.rule {
        member.rule = if matches!(pass.selection.rule, Rule::Sample(_)) { 1 } else { 2 };
        member.top_k = sampling.top_k.min(i32::MAX as usize) as u32;
        // The kernels multiply by its inverse, which must be finite.
        member.temperature = sampling.temperature.max(1e-30);
        (member.top_p, member.min_p) = (sampling.top_p, sampling.min_p);
        for (row, noise) in noise.iter_mut().enumerate() {
            *noise = Noise::new(sampling.seed, pass.position(row) + pass.selection.lead).0;
        }
    }
    if !pass.given.is_empty() {
        member.rule = 3;
        noise.iter_mut().zip(pass.given).for_each(|(cell, &token)| *cell = token.into());
    }
}

/// Commits are a pass whose members have only their paths.
pub fn encode_commits(commits: &[&Commit<'_>]) -> Vec<u8> {
    let mut writer = Writer::new(commits.len());
    for &&Commit { place, start, log_offset, path } in commits {
        let member = writer.begin(place, start, log_offset);
        let steps_at = writer.list(&Vec::from_iter(path.iter().map(|&node| node as u8)));
        writer.end(Member { step_count: path.len() as u32, steps_at, ..member });
    }
    writer.bytes
}

/// Words in one row of choices. See `kernels/common/choices.cuh`.
pub fn choice_words(top: usize) -> usize {
    6 + 2 * top
}

/// With `rescored` logits, the row may list more than the `top` tokens that are wanted.
pub fn decode_choice(words: &[u32], rescored: &[u32], top: usize) -> Choice {
    let [lowest, highest, log_sum] = [words[2], words[3], words[4]].map(f32::from_bits);
    let logprob = |logit| f32::from_bits(logit) - highest - log_sum;
    let mut choice = Choice {
        token: words[0],
        logprob: logprob(words[1]),
        top: words[6..].as_chunks().0.iter().map(|&[token, logit]| (token, logprob(logit))).collect(),
        range: highest.is_finite().then_some((lowest, highest)),
    };
    if !rescored.is_empty() {
        choice.rescore(rescored.iter().copied().map(logprob), top);
    }
    choice
}
