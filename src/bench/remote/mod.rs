//! Answers from any OpenAI-compatible server, so that other engines meet the same prompts and graders.

mod server;
mod stream;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

pub use server::Server;
use server::Status;

use super::grade::{END_OF_REASONING, START_OF_REASONING};
use super::jsonl::Object;
use super::runner::{Answerer, Job, Outcome, WARM_UP_TOKENS};
use crate::support::{Monitor, refuse, waiting};

/// No set holds this prompt, so the server's cache helps no row that is timed.
const WARM_UP_PROMPT: &str = "Count from one to twenty in words.";

/// What every request of a run holds, beside its prompt.
pub struct Wording {
    /// Whether the prompt is continued as it is, with no chat template.
    pub raw: bool,
    pub system: Option<String>,
    /// Whether the model is asked to reason.
    pub thinks: bool,
    /// The seed of the first sample, unless decoding is greedy.
    pub seed: Option<u64>,
    /// The fields that must be obeyed.
    pub fields: Object,
    /// Fields beyond OpenAI's own that only switch something off, which a server may have on by default.
    pub neutral_fields: Object,
}

pub struct Remote<'a> {
    server: Arc<Server>,
    wording: Wording,
    monitor: &'a dyn Monitor,
    sender: Sender<(usize, Outcome)>,
    answers: Receiver<(usize, Outcome)>,
}

/// The model to ask for, if the user named none.
pub fn only_model(server: &Arc<Server>, monitor: &dyn Monitor) -> Result<String> {
    let models = in_background(server, monitor, Server::models)?;
    let models = models.map_err(|error| anyhow!(server.describe(&error))).context("cannot list the server's models")?;
    match &models[..] {
        [only] => Ok(only.clone()),
        [] => refuse!("the server lists no models: name one with --model"),
        _ => refuse!(
            "the server has {} models, such as {}: name one with --model",
            models.len(),
            models[..2].join(" and ")
        ),
    }
}

/// Waits for an exchange without going deaf to an interruption.
fn in_background<T: Send + 'static>(
    server: &Arc<Server>,
    monitor: &dyn Monitor,
    exchange: impl FnOnce(&Server) -> T + Send + 'static,
) -> Result<T> {
    let (server, (sender, receiver)) = (Arc::clone(server), mpsc::channel());
    thread::Builder::new().spawn(move || sender.send(exchange(&server)).ok()).context("cannot start a thread")?;
    waiting::receive(&receiver, monitor)?.context("the request was dropped")
}

fn ask(server: &Server, (endpoint, body): (&str, Value)) -> Result<Outcome> {
    let began = Instant::now();
    stream::read(server.post(endpoint, &body)?, began)
}

impl<'a> Remote<'a> {
    pub fn new(server: Arc<Server>, wording: Wording, monitor: &'a dyn Monitor) -> Self {
        let (sender, answers) = mpsc::channel();
        Self { server, wording, monitor, sender, answers }
    }

    /// The endpoint and the body of a request.
    fn request(&self, prompt: &str, sample: u32) -> (&'static str, Value) {
        let Wording { raw, system, seed, fields, neutral_fields, .. } = &self.wording;
        let mut body = json!({"stream": true, "stream_options": {"include_usage": true}});
        neutral_fields.iter().chain(fields).for_each(|(name, value)| body[name] = value.clone());
        if let Some(seed) = seed {
            body["seed"] = seed.wrapping_add(sample.into()).into();
        }
        if *raw {
            body["prompt"] = prompt.into();
            return ("completions", body);
        }
        let messages = system.iter().map(|text| ("system", &**text)).chain([("user", prompt)]);
        body["messages"] = messages.map(|(role, content)| json!({"role": role, "content": content})).collect();
        ("chat/completions", body)
    }

    fn try_out(&self) -> Result<Result<Outcome>> {
        let (endpoint, mut body) = self.request(WARM_UP_PROMPT, 0);
        body["max_tokens"] = WARM_UP_TOKENS.into();
        in_background(&self.server, self.monitor, move |server| ask(server, (endpoint, body)))
    }
}

impl Answerer for Remote<'_> {
    /// Also finds out which fields the server takes. Any other failure comes again in a row, where it is reported.
    fn warm_up(&mut self, _jobs: &[Job<'_>]) -> Result<()> {
        let mut answer = self.try_out()?;
        let status = answer.as_ref().err().and_then(|error| error.downcast_ref::<Status>());
        if status.is_some_and(|status| matches!(status.code, 400 | 422)) {
            let neutral = std::mem::take(&mut self.wording.neutral_fields);
            answer = self.try_out()?;
            if answer.is_ok() {
                let names = Vec::from_iter(neutral.keys().map(String::as_str)).join(", ");
                self.monitor.notice(&format!("the server refuses one of {names}, so its own defaults for those apply"));
            } else {
                self.wording.neutral_fields = neutral;
            }
        }
        if answer.is_ok_and(|answer| answer.stats.generated == 0) {
            self.monitor.notice("the server reports no usage, so its tokens cannot be counted and it gets no speed");
        }
        Ok(())
    }

    fn start(&mut self, ticket: usize, job: &Job<'_>) -> Result<()> {
        let request = self.request(&job.case.problem().prompt, job.sample);
        let (server, sender, thinks) = (Arc::clone(&self.server), self.sender.clone(), self.wording.thinks);
        let exchange = move || {
            let mut outcome = ask(&server, request).unwrap_or_else(|error| Outcome::failed(server.describe(&error)));
            // A server that leaves the reasoning in the text does not show that its prompt opened it.
            let is_cut_off = outcome.ending.as_deref() == Ok("length");
            let is_open =
                !outcome.text.contains(START_OF_REASONING) && (is_cut_off || outcome.text.contains(END_OF_REASONING));
            outcome.starts_in_reasoning = thinks && is_open;
            sender.send((ticket, outcome)).ok()
        };
        thread::Builder::new().spawn(exchange).map(drop).context("cannot start a thread")
    }

    fn advance(&mut self) -> Result<Vec<(usize, Outcome)>> {
        Ok(waiting::receive(&self.answers, self.monitor)?.into_iter().collect())
    }
}
