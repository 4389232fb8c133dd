//! The architectures that can be run, and what sets each apart. No key of a file says these things.

use crate::backend::Pairing;

#[derive(Clone, Copy)]
pub struct Architecture {
    pub name: &'static str,
    pub pairing: Pairing,
    /// Each query head and key head has an RMS norm.
    pub head_norms: bool,
    /// Most layers are delta-net, and the others have gated attention.
    pub hybrid: bool,
    /// The feed-forward blocks are routed experts.
    pub experts: bool,
    /// The file gives factors for the embedding, the residuals, the attention scores and the logits.
    pub scaled: bool,
    /// Each layer whose number, counted from one, is a multiple of this has no RoPE.
    pub nope_interval: Option<usize>,
}

const QWEN3: Architecture = Architecture {
    name: "qwen3",
    pairing: Pairing::Halves,
    head_norms: true,
    hybrid: false,
    experts: false,
    scaled: false,
    nope_interval: None,
};
const LLAMA: Architecture = Architecture { name: "llama", pairing: Pairing::Adjacent, head_norms: false, ..QWEN3 };

pub const ARCHITECTURES: [Architecture; 8] = [
    Architecture { name: "qwen35", hybrid: true, ..QWEN3 },
    Architecture { name: "qwen35moe", hybrid: true, experts: true, ..QWEN3 },
    QWEN3,
    Architecture { name: "qwen3moe", experts: true, ..QWEN3 },
    Architecture { name: "qwen2", head_norms: false, ..QWEN3 },
    LLAMA,
    Architecture { name: "smollm3", nope_interval: Some(4), ..LLAMA },
    Architecture { name: "granitemoe", experts: true, scaled: true, ..LLAMA },
];

impl Architecture {
    pub fn named(name: &str) -> Option<Self> {
        ARCHITECTURES.into_iter().find(|known| known.name == name)
    }

    /// What the layers of a file follow. A DFlash draft, under any of its names, has those of Qwen3.
    pub fn of_layers(name: &str) -> Self {
        Self::named(name).unwrap_or(QWEN3)
    }
}

pub fn is_target_architecture(name: &str) -> bool {
    Architecture::named(name).is_some()
}
