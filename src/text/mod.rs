//! Text to tokens and back, as the model's own file describes: its vocabulary, its merging rule, its chat template.

mod bpe;
mod pieces;
mod sentencepiece;
mod specials;
mod template;
#[cfg(test)]
mod tests;
mod tokenizer;
mod vocabulary;

pub use tokenizer::Tokenizer;
pub use vocabulary::vocabulary_difference;
