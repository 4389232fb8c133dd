//! The ways in which converters write a DFlash draft as GGUF. A checkpoint is imported in llama.cpp's.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Dialect {
    LlamaCpp,
    Lucebox,
    /// Also beellama's.
    Buun,
}

impl Dialect {
    pub fn of(architecture: &str) -> Option<Self> {
        match architecture {
            "dflash" => Some(Self::LlamaCpp),
            "qwen35-dflash-draft" => Some(Self::Lucebox),
            "dflash-draft" => Some(Self::Buun),
            _ => None,
        }
    }

    /// Where keys may be, beside under the architecture.
    pub fn key_prefixes(architecture: &str) -> [String; 4] {
        let nested = format!("{architecture}.dflash");
        [format!("{nested}.dflash2"), nested, "dflash".to_owned(), "tokenizer.ggml".to_owned()]
    }

    /// The stems of the matrix that joins the taps, and of the norm after it.
    pub fn context_tensors(self) -> (&'static str, &'static str) {
        match self {
            Self::LlamaCpp => ("fc", "enc.output_norm"),
            Self::Lucebox => ("dflash.fc", "dflash.hidden_norm"),
            Self::Buun => ("dflash_fc", "dflash_hidden_norm"),
        }
    }
}
