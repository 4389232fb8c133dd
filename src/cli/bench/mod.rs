//! `draftree bench`: time and score plain, chain and tree decoding, or a server, on sets of prompts.

mod progress;
mod remote;
mod session;
mod set_flags;
mod settings;

use std::num::NonZero;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use clap::value_parser;

use super::Terminal;
use super::flags::{AnswerFlags, ModelFlags};
use super::notices::EachNoticeOnce;
use super::output_flags::OutputFlags;
use crate::bench::local::Local;
use crate::bench::row::Mode;
use crate::bench::runner::Case;
use crate::bench::sets::{Set, Shard};
use crate::decode::{Budget, Request};
use crate::engine::{Engine, Pair};
use crate::support::{Monitor, refuse};
use session::Session;
pub use set_flags::SetFlags;

#[derive(clap::Args)]
#[command(args_override_self = true, allow_negative_numbers = true)]
#[command(mut_arg("verbose", |flag| flag.help("Also print a line as each row ends")))]
#[command(mut_args(remote::beside_url))]
pub struct Arguments {
    #[command(flatten)]
    sets: SetFlags,
    /// Run only part I of N of what --limit leaves, counted from 1
    #[arg(long, value_name = "I/N", help_heading = "Sets")]
    shard: Option<Shard>,
    /// Grade humaneval by running the answers, in a sandbox
    #[arg(long, help_heading = "Sets")]
    run_code: bool,

    #[command(flatten)]
    models: ModelFlags,
    /// Measure this OpenAI-compatible server in place of a model. A key comes from OPENAI_API_KEY
    #[arg(long, value_name = "URL", help_heading = "Models")]
    url: Option<String>,
    #[command(flatten)]
    answer: AnswerFlags,
    /// The ways to decode [default: all; with --chain, plain and chain]
    #[arg(long, value_name = "A,B", value_delimiter = ',', ignore_case = true, conflicts_with = "chain")]
    #[arg(help_heading = "Decoding")]
    modes: Vec<Mode>,
    /// Run every mode but the last on only the first N prompts of each set [default: all]
    #[arg(long, value_name = "N", help_heading = "Decoding")]
    baseline_limit: Option<NonZero<usize>>,
    /// Prompts that run at once, up to 64. The answers are the same
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u8).range(1..=64))]
    #[arg(help_heading = "Decoding")]
    parallel: u8,
    /// Answers to each prompt, with seeds in a row, for pass@k
    #[arg(long, value_name = "K", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1024))]
    #[arg(help_heading = "Sampling")]
    samples: u32,

    /// Append one line for each prompt, mode and sample, and skip those that the file has
    #[arg(long, value_name = "FILE.jsonl", help_heading = "Output")]
    out: Option<PathBuf>,
    #[command(flatten)]
    output: OutputFlags,
}

pub fn run(arguments: &Arguments, terminal: &Arc<Terminal>) -> Result<()> {
    if let Some(address) = &arguments.url {
        return remote::run(arguments, address, terminal);
    }
    let mut setup = arguments.models.setup(arguments.answer.budget, false);
    setup.parallel = arguments.parallel.into();
    let mut request = arguments.answer.request()?;
    request.check()?;
    arguments.modes(&request, !setup.declines_draft() && arguments.answer.budget != Budget::Nodes(0))?;
    let sets = arguments.sets.load(&**terminal)?;
    let session = Session::open(arguments, &sets, terminal)?;
    session.earlier().into_iter().for_each(|earlier| settings::restore_placement(earlier, &mut setup));

    let mut pair = Pair::open(&setup, Arc::new(EachNoticeOnce::new(terminal)))?;
    arguments.answer.complete(&mut request, &pair)?;
    arguments.check_sampling(&request)?;
    session.restore_seed(&mut request);
    let cases = arguments.cases(&sets, |text| arguments.answer.encode(&pair, text), &**terminal)?;
    pair.setup.longest_prompt = Some(longest_prompt(&cases, &pair));
    let context = arguments.context(&cases, &request, &mut pair)?;
    let plan = pair.plan(context)?;
    let modes = arguments.modes(&request, plan.budget > 0)?;
    if arguments.baseline_limit.is_some() && modes.len() == 1 {
        terminal.notice(&format!("--baseline-limit has no effect: {} is the only mode", modes[0]));
    }
    let machine = settings::describe_engine(arguments, &request, &modes, &pair, &plan)?;
    let settings = settings::describe(machine, arguments, &request, &modes);
    session.run(&cases, &settings, || Ok(Local::new(Engine::upload(pair, plan)?, &request)))
}

/// Room for the longest prompt that the model can take at all, and for its answer.
pub fn context_for(cases: &[Case<'_>], flags: &AnswerFlags, request: &Request, pair: &mut Pair) -> Result<usize> {
    flags.context_for(longest_prompt(cases, pair), request.max_tokens, pair)
}

/// The tokens of the longest prompt that the model can take.
pub fn longest_prompt(cases: &[Case<'_>], pair: &Pair) -> usize {
    let lengths = cases.iter().filter_map(|case| case.tokens.as_ref().ok()).map(Vec::len);
    lengths.filter(|&length| length < pair.models.target.context_limit).max().unwrap_or(1)
}

impl Arguments {
    /// The context is also the pool that all runs share, so it has room for each of them as far as that fits.
    fn context(&self, cases: &[Case<'_>], request: &Request, pair: &mut Pair) -> Result<usize> {
        if let Some(context) = self.models.ctx {
            return Ok(context);
        }
        let one = context_for(cases, &self.answer, request, pair)?;
        let all = one.saturating_mul(self.parallel.into()).min(pair.models.target.context_limit);
        if all > one { pair.context_between(one, all) } else { Ok(one) }
    }

    fn check_sampling(&self, request: &Request) -> Result<()> {
        let is_part = self.shard.is_some_and(|shard| shard.count > 1);
        match request.sampling {
            Some(_) if is_part && self.answer.sampling.seed.is_none() => {
                refuse!("--shard with sampling needs --seed, or each shard would draw its own")
            }
            None if self.samples > 1 => refuse!("--samples needs a --temperature above 0, or all would be the same"),
            _ => Ok(()),
        }
    }

    fn modes(&self, request: &Request, has_draft: bool) -> Result<Vec<Mode>> {
        let asked = if request.chain { &[Mode::Plain, Mode::Chain] } else { &self.modes[..] };
        if let Some(mode) = asked.iter().find(|&&mode| mode != Mode::Plain && !has_draft) {
            refuse!("the mode {mode} needs a draft, and a budget above 0");
        }
        let wanted = |mode: &Mode| asked.contains(mode) || asked.is_empty() && (has_draft || *mode == Mode::Plain);
        Ok(Mode::LOCAL.into_iter().filter(wanted).collect())
    }

    fn cases<'a>(
        &self,
        sets: &'a [Set],
        encode: impl Fn(&str) -> Result<Vec<u32>>,
        monitor: &dyn Monitor,
    ) -> Result<Vec<Case<'a>>> {
        let shard = self.shard.unwrap_or(Shard::WHOLE);
        let cases = Case::encode_all(sets, |index| shard.holds(index), encode, monitor)?;
        if cases.is_empty() {
            monitor.notice(&format!("shard {shard} is empty: there are fewer prompts than shards"));
        }
        Ok(cases)
    }
}
