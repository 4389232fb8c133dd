//! Renders a chat template as transformers does. A template is a program from a stranger, so it runs within limits.

mod jinja2;
mod python;

use std::io;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Mutex, PoisonError};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use minijinja::{Environment, Error, ErrorKind, Value};

pub use python::{from_json, to_json};

use crate::format::quoted;

pub const MAX_TEMPLATE_BYTES: usize = 128 << 10;
/// One unit pays for an instruction, or for 64 bytes of data.
const BASE_FUEL: u64 = 200_000;
/// Fuel does not cover compiling, which is quadratic in the length of an expression. Real templates take milliseconds.
const DEADLINE: Duration = Duration::from_secs(5);
/// Compiling and dropping recurse, as deep as the limits above allow. Pages that are not reached cost nothing.
pub const STACK_BYTES: usize = 256 << 20;
const NAME: &str = "template";

pub struct Template(Environment<'static>);

impl Template {
    pub fn compile(source: &str) -> Result<Self> {
        ensure!(source.len() <= MAX_TEMPLATE_BYTES, "it is longer than the limit of 128 KiB");
        let source = source.to_owned();
        within_limits(move || {
            let mut environment = jinja2::environment()?;
            environment.add_template_owned(NAME, jinja2::translate(&source))?;
            Ok(Self(environment))
        })
    }

    pub fn render(&self, inputs: Value) -> Result<String> {
        // The clone shares the compiled template. Only the fuel is its own.
        let mut environment = self.0.clone();
        environment.set_fuel(Some(BASE_FUEL + fuel_for(&inputs)));
        within_limits(move || environment.get_template(NAME)?.render(inputs))
    }
}

/// Each byte and each value of the messages and the tools brings more fuel, so no conversation is too long for it.
fn fuel_for(value: &Value) -> u64 {
    const PER_BYTE: u64 = 8;
    const PER_VALUE: u64 = 2000;
    let inside = match (value.as_str(), value.as_object()) {
        (Some(text), _) => PER_BYTE * text.len() as u64,
        (_, Some(object)) => {
            object.try_iter_pairs().into_iter().flatten().map(|(key, item)| fuel_for(&key) + fuel_for(&item)).sum()
        }
        _ => 0,
    };
    PER_VALUE + inside
}

fn within_limits<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T> {
    let explained = move || match work() {
        Ok(result) => Ok(result),
        Err(error) if error.kind() == ErrorKind::OutOfFuel => bail!("it takes too much time or memory"),
        Err(error) => bail!("{}", quoted(&error.to_string())),
    };
    // One such stack at a time leaves room for the rest under `ulimit -v`.
    static TURN: Mutex<()> = Mutex::new(());
    let (_turn, (sender, receiver)) = (TURN.lock().unwrap_or_else(PoisonError::into_inner), mpsc::channel());
    let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(explained())));
    let thread = thread.context("there is too little memory to run the chat template")?;
    let outcome = receiver.recv_timeout(DEADLINE).with_context(|| format!("it gave no result within {DEADLINE:?}"))?;
    let _ = thread.join();
    outcome
}

/// Whether a failure may be due to the machine, so that another try can succeed.
pub fn may_pass(error: &anyhow::Error) -> bool {
    error.is::<io::Error>() || error.is::<RecvTimeoutError>()
}
