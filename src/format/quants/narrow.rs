//! Packs values into Q4_K and Q3_K. This runs while a draft loads, so each group takes its own range, where ggml searches for a
//! slightly better one.

use std::array;

use half::f16;

const MOST_QUANT: f32 = 15.0;
const MOST_SMALL_SCALE: f32 = 63.0;

/// The nearest whole number from zero to `most`. Adding 2^23 leaves it in the low bits, which vectorises where a cast does not.
fn rounded(value: f32, most: f32) -> u8 {
    (value.clamp(0.0, most) + (1 << 23) as f32).to_bits() as u8
}

fn inverse(value: f32) -> f32 {
    if value > 0.0 { value.recip() } else { 0.0 }
}

/// The least and the greatest of a group's values and zero.
fn range<const COUNT: usize>(group: &[f32; COUNT]) -> (f32, f32) {
    let (mut least, mut greatest) = ([0.0; 4], [0.0; 4]);
    for values in group.as_chunks::<4>().0 {
        least = array::from_fn(|lane| if values[lane] < least[lane] { values[lane] } else { least[lane] });
        greatest = array::from_fn(|lane| if values[lane] > greatest[lane] { values[lane] } else { greatest[lane] });
    }
    (least.into_iter().fold(0.0, f32::min), greatest.into_iter().fold(0.0, f32::max))
}

/// Eight sizes as multiples of one unit, in six bits each.
fn in_six_bits(sizes: [f32; 8]) -> (f16, [u8; 8]) {
    let unit = f16::from_f32(sizes.into_iter().fold(0.0, f32::max) / MOST_SMALL_SCALE);
    let factor = inverse(unit.to_f32());
    (unit, sizes.map(|size| rounded(size * factor, MOST_SMALL_SCALE)))
}

pub fn q4_k(values: &[f32; 256]) -> [u8; 144] {
    let groups = values.as_chunks::<32>().0;
    let ranges: [_; 8] = array::from_fn(|group| range(&groups[group]));
    let (scale, scales) = in_six_bits(ranges.map(|(least, greatest)| (greatest - least) / MOST_QUANT));
    let (minimum, minimums) = in_six_bits(ranges.map(|(least, _)| least.abs()));

    let mut block = [0; 144];
    block[..2].copy_from_slice(&scale.to_le_bytes());
    block[2..4].copy_from_slice(&minimum.to_le_bytes());
    for (early, late) in (0..4).zip(4..) {
        block[4 + early] = scales[early] | scales[late] >> 4 << 6;
        block[8 + early] = minimums[early] | minimums[late] >> 4 << 6;
        block[12 + early] = scales[late] & 15 | minimums[late] << 4;
    }
    let (scale, minimum) = (scale.to_f32(), minimum.to_f32());
    for (index, group) in groups.iter().enumerate() {
        let (factor, offset) = (inverse(scale * f32::from(scales[index])), minimum * f32::from(minimums[index]));
        for (byte, value) in block[16 + index / 2 * 32..][..32].iter_mut().zip(group) {
            *byte |= rounded((value + offset) * factor, MOST_QUANT) << (index % 2 * 4);
        }
    }
    block
}

/// The value of the greatest size, which the most negative quant will stand for.
fn extreme(values: &[f32; 16]) -> f32 {
    let (least, greatest) = range(values);
    if greatest > -least { greatest } else { least }
}

/// The multiples of `unit` nearest to some values, from `-half` to just below `half`, and raised by `half`.
fn centred(values: &[f32; 16], unit: f32, half: f32) -> [u8; 16] {
    let factor = inverse(unit.abs()).copysign(unit);
    values.map(|value| rounded(value * factor + half, 2.0 * half - 1.0))
}

pub fn q3_k(values: &[f32; 256]) -> [u8; 110] {
    let groups = values.as_chunks::<16>().0;
    let steps = array::from_fn(|group| extreme(&groups[group]) / -4.0);
    let scale = f16::from_f32(extreme(&steps) / -32.0);

    let mut block = [0; 110];
    block[108..].copy_from_slice(&scale.to_le_bytes());
    let scale = scale.to_f32();
    for (index, (group, small)) in groups.iter().zip(centred(&steps, scale, 32.0)).enumerate() {
        block[96 + index % 8] |= (small & 15) << (index / 8 * 4);
        block[104 + index % 4] |= small >> 4 << (index / 4 * 2);
        let quants = centred(group, scale * (f32::from(small) - 32.0), 4.0);
        let (high, low) = block.split_at_mut(32);
        for ((high, low), quant) in
            high[index % 2 * 16..].iter_mut().zip(&mut low[index / 8 * 32 + index % 2 * 16..]).zip(quants)
        {
            *high |= quant >> 2 << (index / 2);
            *low |= (quant & 3) << (index % 8 / 2 * 2);
        }
    }
    block
}
