//! `draftree serve`: answer clients over HTTP.

mod log;
mod monitor;

use std::io::{self, Write};
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Parser;

use self::log::Log;
use self::monitor::EngineMonitor;
use super::answer::summary;
use super::answer_flags::switch;
use super::flags::{CacheFlags, ModelFlags};
use super::model_defaults::ModelDefaults;
use super::reasoning_flags::{ReasoningFlags, check_wishes};
use super::sampling_flags::{SamplingFlags, with_models_own_default};
use super::terminal::{Terminal, printable};
use crate::decode::{Budget, Request};
use crate::engine::{Engine, Pair, Setup};
use crate::hub::RecommendedSampling;
use crate::serve::{self, Access, Defaults, Settings, Socket};
use crate::support::{Monitor, Refusal, plain_text, refuse};

const KEY_VARIABLE: &str = "DRAFTREE_API_KEY";
const USUAL_PARALLEL: usize = 4;
const MAX_REPLIES_BYTES: u64 = 16 << 20;

#[derive(Parser)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("ctx", |ctx| ctx.help("Prompt and new tokens together at most [default: the most that fits]")))]
#[command(mut_arg("effort", |flag| flag.help("The reasoning effort of a request that names none; none turns reasoning off unless a request turns it on [default: the template's]")))]
#[command(mut_arg("think_budget", |flag| flag.help("The most tokens of reasoning, for a request that names no budget [default: no limit]")))]
#[command(mut_arg("seed", |flag| flag.help("The seed of a request that names none [default: a new one each time]")))]
#[command(mut_args(with_models_own_default))]
pub struct Arguments {
    /// The address to listen on
    #[arg(long, default_value = "127.0.0.1", help_heading = "Server")]
    host: String,
    /// 0 takes a free one
    #[arg(long, default_value_t = 8080, help_heading = "Server")]
    port: u16,
    /// The key that clients must send; needed on any address but loopback [default: $DRAFTREE_API_KEY]
    #[arg(long, value_name = "KEY", allow_hyphen_values = true, help_heading = "Server")]
    api_key: Option<String>,
    /// Serve without a key, on any address
    #[arg(long, conflicts_with = "api_key", help_heading = "Server")]
    no_auth: bool,
    /// A web origin that may call the server, besides loopback's, or * for all; may be repeated
    #[arg(long, value_name = "URL", value_delimiter = ',', value_parser = origin, help_heading = "Server")]
    allow_origin: Vec<String>,
    /// A name that clients may use for this machine, besides localhost, or * for all; may be repeated
    #[arg(long, value_name = "NAME", value_delimiter = ',', value_parser = host_name, help_heading = "Server")]
    allow_host: Vec<String>,
    /// Requests that run at once, up to 64; they share the context's memory [default: 4, or fewer if memory is short]
    #[arg(long, value_name = "N", help_heading = "Server")]
    parallel: Option<usize>,
    /// Waiting requests at most; one more gets 429
    #[arg(long, value_name = "N", default_value_t = 64, help_heading = "Server")]
    queue: usize,
    /// Print the slots, the context and the memory plan, and load no weights
    #[arg(long, help_heading = "Server")]
    dry_run: bool,
    #[command(flatten)]
    cache: CacheFlags,

    #[command(flatten)]
    models: ModelFlags,
    /// New tokens at most, for a request that names no limit [default: the room that its prompt leaves]
    #[arg(short = 'n', long, value_name = "N", help_heading = "Decoding")]
    max_tokens: Option<usize>,
    /// Draft nodes per step: auto, or 0 (plain decoding) to 255
    #[arg(long, value_name = "N", default_value = "auto", help_heading = "Decoding")]
    budget: Budget,
    /// No siblings: verify only the draft's own best sequence
    #[arg(long, help_heading = "Decoding")]
    chain: bool,
    /// Whether guesses from earlier in the text join the draft's tree [default: on; off with --chain]
    #[arg(long, value_name = "on|off", value_parser = switch(), ignore_case = true, hide_possible_values = true)]
    #[arg(help_heading = "Decoding")]
    lookup: Option<bool>,
    #[command(flatten)]
    reasoning: ReasoningFlags,
    #[command(flatten)]
    sampling: SamplingFlags,

    /// Make the requests say the strings of this JSON array, in turn
    #[arg(long, value_name = "FILE", hide = true)]
    replies: Option<PathBuf>,
    /// Milliseconds of silence in a stream before a heartbeat
    #[arg(long, value_name = "MS", default_value_t = 5000, value_parser = clap::value_parser!(u32).range(1..), hide = true)]
    heartbeat: u32,
    /// Make the target's pass fail in this step of a request
    #[arg(long, value_name = "STEP", hide = true)]
    fail_at_step: Option<usize>,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    let address = arguments.address()?;
    let (access, mut defaults) = (arguments.access(address, terminal)?, arguments.defaults()?);
    let replies = arguments.replies.as_deref().map(read_replies).transpose()?.unwrap_or_default();
    let socket = ((!arguments.dry_run).then(|| Socket::bind(address)).transpose())
        .map_err(|error| Refusal(format!("cannot listen on {address}: {error}; choose another --host or --port")))?;

    let log = Arc::new(Log::start().context("cannot start a thread for the log")?);
    let monitor = Arc::new(EngineMonitor::new(terminal, &log));
    let setup = Setup { parallel: arguments.parallel.unwrap_or(1), ..arguments.models.setup(arguments.budget, false) };
    if arguments.chain && setup.declines_draft() {
        refuse!("--chain contradicts --draft none: a chain is the draft's best sequence");
    }
    if arguments.dry_run && super::dry_run::report_downloads(&setup, false, &**terminal)? {
        return Ok(());
    }
    let mut pair = Pair::open(&setup, monitor.clone())?;
    let own = ModelDefaults::of(&pair)?;
    let context = arguments.models.ctx.or(own.context);
    (defaults.recommended, defaults.seed) = (own.sampling, defaults.seed.or(own.seed));
    defaults.request.max_tokens = arguments.max_tokens.or(own.max_tokens).unwrap_or(usize::MAX);
    defaults.request.constraint = arguments.sampling.constraint(&pair.models.grammars)?;
    if arguments.parallel.is_none() && pair.add_spare_slots(USUAL_PARALLEL, context)? < USUAL_PARALLEL {
        let parallel = pair.setup.parallel;
        terminal.notice(&format!(
            "memory is short, so --parallel is {parallel}: more would slow a lone request or shorten its context"
        ));
    }
    let context = context.map_or_else(|| pair.largest_context(), Ok)?;
    let Some(socket) = socket else { return print_plan(pair, context) };
    let plan = pair.plan(context)?;
    let model = model_name(&setup.model);
    terminal.say(&format!("{model}, with a context of {} tokens; {}", plan.context, describe_sampling(&defaults)));
    let mut engine = Engine::upload(pair, plan)?;
    arguments.cache.apply(&mut engine);

    let settings = Settings {
        model,
        access,
        defaults,
        queue_limit: arguments.queue,
        heartbeat: Duration::from_millis(arguments.heartbeat.into()),
        replies,
        fail_at_step: arguments.fail_at_step,
        log: Box::new(move |line| log.say(line)),
    };
    serve::serve(engine, socket, settings, &**terminal, |address| {
        monitor.begin_serving();
        terminal.promise_result();
        writeln!(io::stdout(), "listening on http://{address}").context("cannot write to standard output")
    })
}

impl Arguments {
    fn address(&self) -> Result<SocketAddr> {
        let wrong = |cause: &dyn std::fmt::Display| Refusal(format!("--host {} is not an address: {cause}", self.host));
        let found = (self.host.trim_matches(['[', ']']), self.port).to_socket_addrs().map_err(|error| wrong(&error))?;
        // Where a name has both kinds, IPv4 is the one that every client tries.
        Ok(found.min_by_key(SocketAddr::is_ipv6).ok_or_else(|| wrong(&"it resolves to nothing"))?)
    }

    fn access(&self, address: SocketAddr, terminal: &Terminal) -> Result<Access> {
        let from_variable = std::env::var_os(KEY_VARIABLE).filter(|key| !key.is_empty());
        if self.no_auth && from_variable.is_some() {
            terminal.notice(&format!("{KEY_VARIABLE} has no effect with --no-auth"));
        }
        let from_variable = from_variable.filter(|_| !self.no_auth).map(|key| key.to_string_lossy().into_owned());
        let key = self.api_key.clone().or(from_variable).map(|key| key.trim().to_owned());
        match &key {
            Some(key) if key.is_empty() || !key.bytes().all(|byte| (b' '..=b'~').contains(&byte)) => {
                refuse!(
                    "--api-key, or {KEY_VARIABLE}, must be printable ASCII and not empty, since it is sent in a header"
                )
            }
            None if !self.no_auth && !address.ip().to_canonical().is_loopback() => refuse!(
                "--host {} is open to other machines: give --api-key or {KEY_VARIABLE}, or --no-auth to let anybody in",
                self.host
            ),
            _ => {}
        }
        let hosts = self.allow_host.iter().chain([&self.host]).cloned().collect();
        Ok(Access { key, origins: self.allow_origin.clone(), hosts })
    }

    fn defaults(&self) -> Result<Defaults> {
        let (max_tokens, sampling) = (self.max_tokens.unwrap_or(usize::MAX), self.sampling.given());
        check_wishes(self.reasoning.wishes())?;
        let request = Request {
            max_tokens,
            think_budget: self.reasoning.think_budget,
            budget: Some(self.budget),
            chain: self.chain,
            lookup: self.lookup,
            ..Request::default()
        };
        request.check()?;
        sampling.check().map_err(|cause| Refusal(cause.to_string()))?;
        let (seed, template) = (self.sampling.seed, self.reasoning.template_settings());
        Ok(Defaults { request, sampling, recommended: RecommendedSampling::default(), seed, template })
    }
}

fn print_plan(mut pair: Pair, context: usize) -> Result<()> {
    let plan = pair.dry_plan(context)?;
    let memory = Vec::from_iter(summary::memory(&pair, &plan)).join("\n");
    Ok(writeln!(io::stdout(), "--parallel {} --ctx {}\n{}", plan.slots, plan.context, printable(&memory))?)
}

fn describe_sampling(defaults: &Defaults) -> String {
    let [plain, thinking] = [false, true].map(|thinks| defaults.sampling.or(defaults.recommended.when(thinks)));
    let when_thinking = if thinking == plain { String::new() } else { format!("; with reasoning: {thinking}") };
    format!("sampling unless a request says otherwise: {plain}{when_thinking}")
}

/// As a browser sends it: in lower case, with no path and no default port.
fn origin(text: &str) -> Result<String, &'static str> {
    match url::Url::parse(text).ok().filter(url::Url::has_host) {
        Some(url) if url.origin().is_tuple() => Ok(url.origin().ascii_serialization()),
        // Editors and desktop apps have schemes of their own.
        Some(_) => Ok(text.trim_end_matches('/').to_owned()),
        None if text == "*" => Ok(text.to_owned()),
        None => Err("expected an origin such as https://chat.example.com, or *"),
    }
}

fn host_name(text: &str) -> Result<String, &'static str> {
    let url = url::Url::parse(&format!("http://{text}")).ok().filter(|_| !text.contains('/'));
    url.and_then(|url| url.host_str().map(str::to_owned)).ok_or("expected a name such as gpu-box.lan, or *")
}

fn read_replies(path: &Path) -> Result<Vec<String>> {
    match serde_json::from_str::<Vec<String>>(&plain_text::read(path, MAX_REPLIES_BYTES)?) {
        Ok(replies) if replies.is_empty() => refuse!("{} holds no replies", path.display()),
        Ok(replies) => Ok(replies),
        Err(error) => refuse!("{} is not a JSON array of strings: {error}", path.display()),
    }
}

/// Clients see this, so it holds none of this machine's folders.
fn model_name(model: &str) -> String {
    let name = model.rsplit('/').next().unwrap_or(model);
    name.strip_suffix(".gguf").unwrap_or(name).to_owned()
}
