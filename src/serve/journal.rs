//! The account of requests: one log line for each, and the totals behind `/metrics`. No prompt gets into either.

use std::collections::{BTreeMap, HashSet};
use std::fmt::Write;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::error::ApiError;
use crate::decode::Stats;
use crate::prefix::Occupancy;

/// Clients choose the names of unknown fields, so only so many notices are remembered and given.
const MAX_NOTICES: usize = 200;
const FIRST_TOKEN_BUCKETS: [f64; 10] = [0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0, 300.0];

pub type Log = Box<dyn Fn(&str) + Send + Sync>;

pub struct Journal {
    log: Log,
    totals: Mutex<Totals>,
}

pub struct Load {
    pub waiting: usize,
    pub running: usize,
}

pub enum Outcome {
    /// It has the finish reason of its last choice.
    Answered(&'static str),
    Abandoned,
    Failed(ApiError),
}

/// What the engine did for a request, over all its choices.
#[derive(Default)]
pub struct Record {
    /// The time from the request's arrival until its first run had a slot.
    queued: Duration,
    has_begun: bool,
    /// The time from the request's arrival.
    pub first_token: Option<Duration>,
    /// Why no more of the first prompt was cached.
    cache_miss: Option<String>,
    pub counts: Counts,
}

#[derive(Default)]
pub struct Counts {
    prompt: usize,
    cached: usize,
    generated: usize,
    /// The generated tokens that came from steps, and not from a prefill.
    stepped: usize,
    steps: usize,
    drafted: usize,
    accepted: usize,
    swaps: usize,
    prefill: Duration,
    decode: Duration,
}

#[derive(Default)]
struct Totals {
    /// By route and status.
    requests: BTreeMap<(&'static str, u16), usize>,
    counts: Counts,
    /// One for each bucket, then one for all.
    first_tokens: [usize; FIRST_TOKEN_BUCKETS.len() + 1],
    first_token_time: Duration,
    occupancy: Occupancy,
    cache_bytes: u64,
    notices: HashSet<String>,
}

impl Counts {
    pub fn of_run(prompt: usize, generated: usize, stats: &Stats) -> Self {
        Self {
            prompt,
            cached: stats.cached_tokens,
            generated,
            stepped: stats.step_tokens.iter().sum(),
            steps: stats.steps(),
            drafted: stats.drafted(),
            accepted: stats.accepted(),
            swaps: stats.swaps,
            prefill: stats.prefill,
            decode: stats.decode(),
        }
    }

    pub fn add(&mut self, other: &Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.generated += other.generated;
        self.stepped += other.stepped;
        self.steps += other.steps;
        self.drafted += other.drafted;
        self.accepted += other.accepted;
        self.swaps += other.swaps;
        self.prefill += other.prefill;
        self.decode += other.decode;
    }
}

impl Record {
    pub fn unstarted(arrived: Instant) -> Self {
        Self { queued: arrived.elapsed(), ..Self::default() }
    }

    /// One of the request's runs has got its slot.
    pub fn begin(&mut self, arrived: Instant, stats: &Stats) {
        if !std::mem::replace(&mut self.has_begun, true) {
            (self.queued, self.cache_miss) = (arrived.elapsed(), stats.cache_miss.as_ref().map(ToString::to_string));
        }
    }

    fn describe(&self) -> String {
        let Counts { prompt, cached, generated, stepped, steps, swaps, decode, .. } = self.counts;
        let mut parts = vec![format!("waited {:.3} s", self.queued.as_secs_f64())];
        if prompt > 0 {
            let why = self.cache_miss.as_ref().map(|why| format!(" ({why})")).unwrap_or_default();
            parts.push(format!("prompt {prompt} tokens, {cached} cached{why}"));
        }
        if let Some(time) = self.first_token {
            parts.push(format!("first token after {:.3} s; {generated} generated", time.as_secs_f64()));
        }
        if steps > 0 {
            let (speed, per_step) = (stepped as f64 / decode.as_secs_f64(), stepped as f64 / steps as f64);
            parts.push(format!("{speed:.1} tokens/s, {per_step:.2} tokens per step"));
        }
        parts.extend((swaps > 0).then(|| format!("swaps {swaps}")));
        parts.join("; ")
    }
}

impl Journal {
    pub fn new(log: Log) -> Self {
        Self { log, totals: Mutex::default() }
    }

    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.totals.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn notice_once(&self, message: &str) {
        let mut totals = self.totals();
        if totals.notices.len() < MAX_NOTICES && totals.notices.insert(message.to_owned()) {
            (self.log)(&format!("note: {message}"));
        }
    }

    pub fn set_memory(&self, occupancy: Occupancy, cache_bytes: u64) {
        let mut totals = self.totals();
        (totals.occupancy, totals.cache_bytes) = (occupancy, cache_bytes);
    }

    /// For a request that never joined the queue.
    pub fn refused(&self, route: &'static str, error: &ApiError) {
        let field = error.param.as_ref().map(|param| format!(" in {param}"));
        let sizes =
            error.overflow.map(|overflow| format!(": {} tokens in a context of {}", overflow.tokens, overflow.context));
        self.count(route, error.status.as_u16(), &format!("{}{}", error.code, field.or(sizes).unwrap_or_default()));
    }

    /// `others` are the requests beside one that has reached the engine.
    pub fn finished(&self, route: &'static str, record: &Record, outcome: &Outcome, others: Option<Load>) {
        let (status, word) = match outcome {
            Outcome::Answered(reason) => (200, *reason),
            // nginx's status for a client that left.
            Outcome::Abandoned => (499, "client left"),
            Outcome::Failed(error) => (error.status.as_u16(), error.code),
        };
        self.totals().add(record);
        let Occupancy { used_pages, cached_pages, free_pages, .. } = self.totals().occupancy;
        let others = others.filter(|load| load.running + load.waiting > 0).map(|Load { waiting, running }| {
            let pages = used_pages + cached_pages + free_pages;
            format!("; {running} running, {waiting} waiting, {used_pages} of {pages} pages in use")
        });
        self.count(route, status, &format!("{word}; {}{}", record.describe(), others.unwrap_or_default()));
    }

    fn count(&self, route: &'static str, status: u16, details: &str) {
        *self.totals().requests.entry((route, status)).or_default() += 1;
        (self.log)(&format!("{route} {status} {details}"));
    }

    /// In Prometheus's text format.
    pub fn metrics(&self, load: Load) -> String {
        let (totals, mut text) = (self.totals(), String::new());
        let mut family = |name: &str, kind: &str, help: &str, samples: &[(String, f64)]| {
            let _ = writeln!(text, "# HELP draftree_{name} {help}\n# TYPE draftree_{name} {kind}");
            samples.iter().for_each(|(labels, value)| _ = writeln!(text, "draftree_{name}{labels} {value}"));
        };
        let by_route = totals.requests.iter();
        let by_route = by_route
            .map(|((route, status), &count)| (format!("{{route=\"{route}\",status=\"{status}\"}}"), count as f64));
        family("requests_total", "counter", "Requests that have ended.", &Vec::from_iter(by_route));
        let (counts, occupancy) = (&totals.counts, totals.occupancy);
        for (name, help, value) in [
            ("requests_waiting", "Requests in the queue.", load.waiting as f64),
            ("requests_running", "Requests that the engine is answering.", load.running as f64),
            ("runs_running", "Choices that have a slot and their pages.", occupancy.running as f64),
            ("runs_waiting", "Choices that wait for pages, or for a prompt that they share.", occupancy.waiting as f64),
            ("runs_swapped", "Choices whose pages are in host memory for now.", occupancy.swapped as f64),
            ("slots_free", "Slots that no choice holds.", occupancy.free_slots as f64),
            ("pages_used", "Pages of 64 tokens that choices hold.", occupancy.used_pages as f64),
            ("pages_cached", "Pages that only the prefix cache holds.", occupancy.cached_pages as f64),
            ("pages_free", "Pages that nothing holds.", occupancy.free_pages as f64),
            ("swaps_total", "Times that a choice gave up its pages for a while.", occupancy.swaps as f64),
            ("cache_bytes", "Host memory that holds conversations.", totals.cache_bytes as f64),
            ("prompt_tokens_total", "Tokens of prompts, cached or not.", counts.prompt as f64),
            ("cached_tokens_total", "Tokens of prompts that came from the cache.", counts.cached as f64),
            ("generated_tokens_total", "New tokens.", counts.generated as f64),
            ("steps_total", "Steps, counted for each choice that took part.", counts.steps as f64),
            ("drafted_tokens_total", "Guesses that the target verified.", counts.drafted as f64),
            ("accepted_tokens_total", "Guesses that were kept.", counts.accepted as f64),
            ("prefill_seconds_total", "Time to first tokens, summed over choices.", counts.prefill.as_secs_f64()),
            (
                "decode_seconds_total",
                "Time from first to last tokens, summed over choices.",
                counts.decode.as_secs_f64(),
            ),
        ] {
            family(name, if name.ends_with("_total") { "counter" } else { "gauge" }, help, &[(String::new(), value)]);
        }
        let help = "Time from a request's arrival to its first token.";
        family("time_to_first_token_seconds", "histogram", help, &totals.first_token_samples());
        text
    }
}

impl Totals {
    fn add(&mut self, record: &Record) {
        self.counts.add(&record.counts);
        if let Some(time) = record.first_token {
            let first_bucket = FIRST_TOKEN_BUCKETS.partition_point(|&bound| bound < time.as_secs_f64());
            self.first_tokens[first_bucket..].iter_mut().for_each(|count| *count += 1);
            self.first_token_time += time;
        }
    }

    fn first_token_samples(&self) -> Vec<(String, f64)> {
        let bounds = FIRST_TOKEN_BUCKETS.iter().map(f64::to_string).chain(["+Inf".to_owned()]);
        let buckets =
            bounds.zip(self.first_tokens).map(|(bound, count)| (format!("_bucket{{le=\"{bound}\"}}"), count as f64));
        let (sum, count) = (self.first_token_time.as_secs_f64(), self.first_tokens[FIRST_TOKEN_BUCKETS.len()] as f64);
        buckets.chain([("_sum".to_owned(), sum), ("_count".to_owned(), count)]).collect()
    }
}
