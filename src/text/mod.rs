//! Text to tokens and back, as the model's own file describes: its vocabulary and its merging rule.

mod bpe;
mod merging;
mod pieces;
mod sentencepiece;
mod specials;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

pub use specials::{MARK, TYPED_MARK};
pub use tokenizer::Tokenizer;
pub use vocabulary::vocabulary_difference;
