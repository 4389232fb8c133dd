//! The tensor types that we can run, and their block layouts.

use half::{bf16, f16};

/// How a tensor's values are stored. The names are ggml's.
#[allow(non_camel_case_types)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum TensorType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

impl TensorType {
    pub const ALL: [Self; 7] = [Self::F32, Self::F16, Self::BF16, Self::Q8_0, Self::Q4_K, Self::Q5_K, Self::Q6_K];

    /// The type's number in a GGUF file.
    pub(super) const fn id(self) -> u32 {
        match self {
            Self::F32 => 0,
            Self::F16 => 1,
            Self::BF16 => 30,
            Self::Q8_0 => 8,
            Self::Q4_K => 12,
            Self::Q5_K => 13,
            Self::Q6_K => 14,
        }
    }

    /// Values in a block, and its bytes.
    pub const fn block(self) -> (usize, usize) {
        match self {
            Self::F32 => (1, 4),
            Self::F16 | Self::BF16 => (1, 2),
            Self::Q8_0 => (32, 34),
            Self::Q4_K => (256, 144),
            Self::Q5_K => (256, 176),
            Self::Q6_K => (256, 210),
        }
    }

    /// Bytes of `values` values, which must be whole blocks.
    pub const fn bytes(self, values: usize) -> usize {
        values / self.block().0 * self.block().1
    }

    /// Expands whole blocks.
    pub fn decode(self, bytes: &[u8], values: &mut [f32]) {
        assert_eq!(bytes.len(), self.bytes(values.len()));
        match self {
            Self::F32 => each_block(bytes, values, |block, [value]| *value = f32::from_le_bytes(*block)),
            Self::F16 => each_block(bytes, values, |block, [value]| *value = f16::from_le_bytes(*block).to_f32()),
            Self::BF16 => each_block(bytes, values, |block, [value]| *value = bf16::from_le_bytes(*block).to_f32()),
            Self::Q8_0 => each_block(bytes, values, decode_q8_0),
            Self::Q4_K => {
                each_block::<144, 256>(bytes, values, |block, out| decode_k(block, &[0; 32], &block[16..], out))
            }
            Self::Q5_K => {
                each_block::<176, 256>(bytes, values, |block, out| decode_k(block, &block[16..48], &block[48..], out))
            }
            Self::Q6_K => each_block(bytes, values, decode_q6_k),
        }
    }

    /// Packs whole blocks, to the same bytes as ggml.
    ///
    /// # Panics
    /// For the K types, which we only read.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        assert!(values.len().is_multiple_of(self.block().0));
        match self {
            Self::F32 => values.iter().flat_map(|value| value.to_le_bytes()).collect(),
            Self::F16 => values.iter().flat_map(|&value| f16::from_f32(value).to_le_bytes()).collect(),
            Self::BF16 => values.iter().flat_map(|&value| bf16::from_f32(value).to_le_bytes()).collect(),
            Self::Q8_0 => values.as_chunks().0.iter().map(encode_q8_0).collect::<Vec<_>>().into_flattened(),
            Self::Q4_K | Self::Q5_K | Self::Q6_K => panic!("{self:?} has no encoder"),
        }
    }
}

fn each_block<const BYTES: usize, const VALUES: usize>(
    bytes: &[u8],
    values: &mut [f32],
    decode: impl Fn(&[u8; BYTES], &mut [f32; VALUES]),
) {
    for (block, out) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
        decode(block, out);
    }
}

fn half_at(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

fn decode_q8_0(block: &[u8; 34], out: &mut [f32; 32]) {
    let scale = half_at(block, 0);
    for (value, &quant) in out.iter_mut().zip(&block[2..]) {
        *value = scale * f32::from(quant as i8);
    }
}

fn encode_q8_0(values: &[f32; 32]) -> [u8; 34] {
    let scale = values.iter().fold(0.0_f32, |largest, value| largest.max(value.abs())) / 127.0;
    let inverse = if scale == 0.0 { 0.0 } else { 1.0 / scale };
    let mut block = [0; 34];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (quant, value) in block[2..].iter_mut().zip(values) {
        *quant = (value * inverse).round() as i8 as u8;
    }
    block
}

/// The 6-bit scale and minimum of one of the eight groups of a Q4_K or Q5_K block.
fn scale_and_minimum(packed: &[u8], group: usize) -> (u8, u8) {
    if group < 4 {
        (packed[group] & 63, packed[group + 4] & 63)
    } else {
        let low = packed[group + 4];
        (low & 15 | packed[group - 4] >> 6 << 4, low >> 4 | packed[group] >> 6 << 4)
    }
}

/// Q5_K, or Q4_K when `fifth_bits` are zero.
fn decode_k(block: &[u8], fifth_bits: &[u8], nibbles: &[u8], out: &mut [f32; 256]) {
    let (block_scale, block_minimum) = (half_at(block, 0), half_at(block, 2));
    for (group, out) in out.as_chunks_mut::<32>().0.iter_mut().enumerate() {
        let (scale, minimum) = scale_and_minimum(&block[4..16], group);
        let (scale, minimum) = (block_scale * f32::from(scale), block_minimum * f32::from(minimum));
        for ((value, low), high) in out.iter_mut().zip(&nibbles[group / 2 * 32..]).zip(fifth_bits) {
            let quant = low >> (group % 2 * 4) & 15 | (high >> group & 1) << 4;
            *value = scale * f32::from(quant) - minimum;
        }
    }
}

fn decode_q6_k(block: &[u8; 210], out: &mut [f32; 256]) {
    let block_scale = half_at(block, 208);
    for (group, out) in out.as_chunks_mut::<16>().0.iter_mut().enumerate() {
        let (half, quarter, at) = (group / 8, group % 8 / 2, group % 2 * 16);
        let scale = block_scale * f32::from(block[192 + group] as i8);
        let nibbles = &block[half * 64 + quarter % 2 * 32 + at..];
        let top_bits = &block[128 + half * 32 + at..];
        for ((value, low), high) in out.iter_mut().zip(nibbles).zip(top_bits) {
            let quant = low >> (quarter / 2 * 4) & 15 | (high >> (quarter * 2) & 3) << 4;
            *value = scale * f32::from(quant as i8 - 32);
        }
    }
}
