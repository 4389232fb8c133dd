//! Reads a streamed answer, and times it by the arrival of its chunks.

use std::io::{BufRead, BufReader, Read};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use serde_json::Value;

use super::server::complaint;
use crate::bench::grade::{END_OF_REASONING, START_OF_REASONING};
use crate::bench::runner::Outcome;
use crate::decode::{Stats, StatsDocument};

/// Chunks take about 300 bytes for each token, so this is room for a million tokens.
const MAX_STREAM_BYTES: u64 = 320 << 20;

#[derive(Default)]
struct Streamed {
    reasoning: String,
    content: String,
    finish_reason: Option<String>,
    usage: Value,
    /// When the first text came, and when the latest did.
    text_times: Option<[Instant; 2]>,
    /// When the latest token came. A stop token has no text, and comes with the reason for finishing.
    end: Option<Instant>,
}

/// Reads the answer to a request that was sent at `began`.
pub fn read(body: impl Read, began: Instant) -> Result<Outcome> {
    let (mut lines, mut line) = (BufReader::new(body.take(MAX_STREAM_BYTES)), String::new());
    let (mut streamed, mut has_chunks) = (Streamed::default(), false);
    loop {
        line.clear();
        if lines.read_line(&mut line).context("the stream was cut")? == 0 {
            ensure!(lines.get_ref().limit() > 0, "the stream has more than {} MiB", MAX_STREAM_BYTES >> 20);
            break;
        }
        match line.trim_start_matches('\u{feff}').split_once(':').map(|(field, value)| (field, value.trim())) {
            Some(("data", "[DONE]")) => break,
            Some(("data", data)) if !data.is_empty() => {
                streamed.take(&serde_json::from_str(data).context("a chunk of the stream is not JSON")?)?;
                has_chunks = true;
            }
            Some(("error", message)) => bail!("the server failed in mid-answer: {message}"),
            _ => {}
        }
    }
    ensure!(has_chunks, "the server did not stream its answer");
    streamed.into_outcome(began)
}

impl Streamed {
    fn take(&mut self, chunk: &Value) -> Result<()> {
        let (now, choice) = (Instant::now(), &chunk["choices"][0]);
        if !chunk["error"].is_null() || chunk["object"] == "error" {
            bail!("the server failed in mid-answer: {}", complaint(chunk));
        }
        let delta = &choice["delta"];
        let reasoning = delta["reasoning_content"].as_str().or(delta["reasoning"].as_str()).unwrap_or_default();
        let content = delta["content"].as_str().or(choice["text"].as_str()).unwrap_or_default();
        self.reasoning += reasoning;
        self.content += content;
        if !reasoning.is_empty() || !content.is_empty() {
            self.text_times = Some([self.text_times.map_or(now, |[first, _]| first), now]);
            self.end = Some(now);
        }
        if let (Some(reason), None) = (choice["finish_reason"].as_str(), &self.finish_reason) {
            (self.finish_reason, self.end) = (Some(reason.to_owned()), Some(now));
        }
        if chunk["usage"].is_object() {
            self.usage = chunk["usage"].clone();
        }
        Ok(())
    }

    fn into_outcome(self, began: Instant) -> Result<Outcome> {
        let (finish_reason, end) =
            self.finish_reason.zip(self.end).context("the stream ended before the answer did")?;
        ensure!(!matches!(&*finish_reason, "error" | "abort"), "the server ended the answer with {finish_reason:?}");
        let count =
            |value: &Value| value.as_u64().and_then(|count| u32::try_from(count).ok()).map(|count| count as usize);
        let generated = count(&self.usage["completion_tokens"]).unwrap_or(0);
        let [first, last] = self.text_times.unwrap_or([end; 2]);
        let milliseconds = |time: Duration| time.as_nanos() as f64 / 1e6;
        // A chunk may hold any number of tokens, so only the usage counts them. One chunk of text shows no speed.
        let decode = (generated > 1 && last > first).then(|| end - first);
        let stats = StatsDocument {
            tokens_per_second: decode.map(|time| (generated - 1) as f64 / time.as_secs_f64()),
            cached_tokens: count(&self.usage["prompt_tokens_details"]["cached_tokens"]).unwrap_or(0),
            cache_miss: None,
            prefill_ms: milliseconds(first - began),
            decode_ms: decode.map_or(0.0, milliseconds),
            phases_ms: Default::default(),
            ..StatsDocument::new(generated, &Stats::default(), Duration::ZERO)
        };
        let text = match (&*self.reasoning, &*self.content) {
            ("", content) => content.to_owned(),
            (reasoning, "") => format!("{START_OF_REASONING}{reasoning}"),
            (reasoning, content) => format!("{START_OF_REASONING}{reasoning}{END_OF_REASONING}{content}"),
        };
        let (prompt_length, ending) = (count(&self.usage["prompt_tokens"]), Ok(finish_reason));
        Ok(Outcome { tokens: Vec::new(), text, stats, prompt_length, starts_in_reasoning: false, ending })
    }
}
