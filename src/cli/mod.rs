//! The command line: parse, dispatch, and turn the outcome into an exit code. All printing happens below here.

mod answer;
mod answer_flags;
mod bench;
mod card_advice;
mod changed_files;
mod chat;
mod conversation_file;
mod doctor;
mod dry_run;
mod flags;
mod foreign_flags;
mod grade;
mod model_defaults;
mod models;
mod notices;
mod output_flags;
mod pull;
mod reasoning_flags;
mod report;
mod rm;
mod run;
mod sampling_flags;
mod serve;
mod signals;
mod terminal;
mod tune;

use std::io::{self, Write};
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::support::{Interrupted, Refusal, setting};
use terminal::Terminal;

/// Exact tree speculative decoding for GGUF models, on CUDA and on the CPU
#[derive(Parser)]
#[command(name = "draftree", version, max_term_width = 120)]
struct Arguments {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt
    Run(Box<run::Arguments>),
    /// Hold a conversation
    Chat(Box<chat::Arguments>),
    /// Answer clients over HTTP, in OpenAI's and Anthropic's protocols
    Serve(Box<serve::Arguments>),
    /// Time plain, chain and tree decoding on sets of prompts
    Bench(Box<bench::Arguments>),
    /// Compare the budgets on this machine, and store the result for --budget auto
    Tune(Box<tune::Arguments>),
    /// Merge result files of bench into a table, Markdown, JSON or a chart
    Report(report::Arguments),
    /// Grade any engine's answers to humaneval, math500 or gsm8k
    Grade(grade::Arguments),
    /// List the known models, with their sizes, what is cached and what fits
    Models(models::Arguments),
    /// List the models on this machine, as `models --cached` does
    #[command(alias = "ls")]
    List(models::ListArguments),
    /// Download a model and its draft, or check the cached ones
    Pull(pull::Arguments),
    /// Remove a model's downloads and imports, and say what that freed
    Rm(rm::Arguments),
    /// Describe this machine, and check every kernel against the CPU reference
    Doctor(doctor::Arguments),
    /// Print a script that completes commands and flags in a shell
    Completions { shell: clap_complete::Shell },
}

/// Commands write their results with `writeln!(io::stdout(), …)?`, since `println!` panics on a closed pipe.
fn dispatch(command: Command, terminal: &Arc<Terminal>) -> Result<()> {
    match command {
        Command::Run(arguments) => run::run(*arguments, terminal),
        Command::Chat(arguments) => chat::run(&arguments, terminal),
        Command::Serve(arguments) => serve::run(&arguments, terminal),
        Command::Bench(arguments) => bench::run(&arguments, terminal),
        Command::Tune(arguments) => tune::run(&arguments, terminal),
        Command::Report(arguments) => report::run(&arguments, terminal),
        Command::Grade(arguments) => grade::run(&arguments, terminal),
        Command::Doctor(arguments) => doctor::run(&arguments, terminal),
        Command::Models(arguments) => models::run(&arguments, terminal),
        Command::List(arguments) => models::list_cached(&arguments, terminal),
        Command::Rm(arguments) => rm::run(&arguments, terminal),
        Command::Completions { shell } => print_completions(shell),
        Command::Pull(arguments) => pull::run(&arguments, terminal),
    }
}

pub fn main() -> ExitCode {
    setting::name_flags();
    crate::support::system::spare_addresses_under_ulimit();
    // Read from the bare words, so that a script gets its JSON even when they do not parse.
    let json = std::env::args_os().take_while(|word| word != "--").any(|word| word == "--json");
    let terminal = Arc::new(Terminal::new(json));
    if let Err(advice) = foreign_flags::check(&Arguments::command(), std::env::args_os().skip(1)) {
        terminal.fail(&advice);
        return ExitCode::from(2);
    }
    let command = match Arguments::try_parse() {
        Ok(arguments) => arguments.command,
        Err(error) => return usage(&error, &terminal),
    };
    let watching = signals::watch(&terminal).and_then(|()| changed_files::watch(&terminal));
    let outcome = watching.and_then(|()| dispatch(command, &terminal));
    let failure = outcome.err().filter(|error| !is_closed_pipe(error));
    if let Some(error) = &failure {
        terminal.fail(&if error.is::<Interrupted>() { Interrupted.to_string() } else { format!("{error:#}") });
    }
    ExitCode::from(match (terminal.signal_exit_code(), failure) {
        (Some(code), _) => code,
        (None, None) => 0,
        (None, Some(error)) if error.is::<Refusal>() => 2,
        (None, Some(_)) => 1,
    })
}

fn print_completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if a write fails, as on a closed pipe, so it writes to memory.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "draftree", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

/// Prints help, the version, or what is wrong with the flags.
fn usage(error: &clap::Error, terminal: &Terminal) -> ExitCode {
    let _ = error.print();
    if !error.use_stderr() {
        return ExitCode::SUCCESS;
    }
    let message = error.to_string();
    let cause = message.split("\n\n").next().unwrap_or_default();
    terminal.fail_in_json(cause.trim_start_matches("error: ").trim_end());
    ExitCode::from(2)
}

/// Only a bare error counts: one with context came from a file or a socket, not from standard output.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.chain().count() == 1
        && error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// Prints one JSON document on a line of its own.
fn print_json(document: &impl serde::Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(document)?;
    line.push(b'\n');
    io::stdout().write_all(&line)
}
