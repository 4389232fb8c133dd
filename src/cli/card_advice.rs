//! What the owner of each size of card should run. The rows follow from the files' sizes and from `run --dry-run`.

use serde::Serialize;

#[derive(Serialize)]
pub struct Advice {
    /// The card's memory, as it is sold.
    gigabytes: u64,
    /// The best model that stays whole on such a card with its draft, and so is the fastest.
    whole: &'static str,
    /// A larger model, part of which waits in host memory.
    larger: &'static str,
}

pub const ADVICE: [Advice; 5] = [
    Advice { gigabytes: 8, whole: "qwen3.5-4b", larger: "qwen3.6-35b-a3b" },
    Advice { gigabytes: 12, whole: "qwen3.5-9b", larger: "qwen3.8-27b-iq3" },
    Advice { gigabytes: 16, whole: "qwen3.8-27b-iq3", larger: "qwen3.8-27b" },
    Advice { gigabytes: 24, whole: "qwen3.8-27b", larger: "qwen3.8-27b-q8" },
    Advice { gigabytes: 32, whole: "qwen3.8-27b-q6", larger: "qwen3.5-122b-a10b" },
];

/// A line for the largest of the cards with so many bytes, or for every size if there is no card.
pub fn describe(cards: impl Iterator<Item = u64>) -> String {
    // A driver reports a little less than a card is sold with.
    let own = cards
        .max()
        .map(|bytes| ADVICE.iter().rfind(|row| row.gigabytes <= bytes.div_ceil(1 << 30)).unwrap_or(&ADVICE[0]));
    let lines = ADVICE.iter().filter(|row| own.is_none_or(|own| own.gigabytes == row.gigabytes)).map(|row| {
        format!(
            "With a card of {} GB, {} fits whole, and {} runs with part of it in host memory.\n",
            row.gigabytes, row.whole, row.larger
        )
    });
    lines.collect::<String>()
        + "A model that does not fit streams its weights over the bus. With --draft none, layers on the CPU \
           (--device cpu,cuda:0) can decode faster, but they read prompts far more slowly."
}
