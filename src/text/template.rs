//! Renders the chat template of a file. A template is a program from a stranger, so it runs within limits.

use std::ffi::CString;
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use minijinja::syntax::SyntaxConfig;
use minijinja::{Environment, Error, ErrorKind, Value, context};

use crate::format::quoted;

const MAX_SOURCE_BYTES: usize = 128 << 10;
/// One unit pays for an instruction, or for 64 bytes of data. Each byte of the messages brings one more.
const BASE_FUEL: usize = 200_000;
/// Fuel does not cover compiling, which is quadratic in the length of an expression. Real templates take milliseconds.
const DEADLINE: Duration = Duration::from_secs(5);
/// Compiling and dropping recurse, as deep as the limits above allow. Pages that are not reached cost nothing.
const STACK_BYTES: usize = 256 << 20;

#[derive(Clone)]
pub(super) struct Template {
    pub source: String,
    /// Spellings, or empty.
    pub bos: String,
    pub eos: String,
}

impl Template {
    /// The prompt for one turn, up to where the model's answer begins.
    pub fn render(&self, user: &str, system: Option<&str>, think: bool) -> Result<String> {
        ensure!(self.source.len() <= MAX_SOURCE_BYTES, "it is longer than the limit of 128 KiB");
        let (template, user, system) = (self.clone(), user.to_owned(), system.map(str::to_owned));
        let render = move || match template.run(&user, system.as_deref(), think) {
            Ok(prompt) => Ok(prompt),
            Err(error) if error.kind() == ErrorKind::OutOfFuel => bail!("it takes too much time or memory"),
            Err(error) => bail!("{}", quoted(&error.to_string())),
        };
        let (sender, receiver) = mpsc::channel();
        thread::Builder::new().stack_size(STACK_BYTES).spawn(move || drop(sender.send(render())))?;
        receiver.recv_timeout(DEADLINE).ok().with_context(|| format!("it gave no result within {DEADLINE:?}"))?
    }

    fn run(&self, user: &str, system: Option<&str>, think: bool) -> Result<String, Error> {
        let mut environment = Environment::new();
        environment.set_debug(false);
        environment.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
        environment.set_fuel(Some((BASE_FUEL + user.len() + system.map_or(0, str::len)) as u64));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("strftime_now", strftime_now);
        environment.add_function("raise_exception", |message: String| {
            Err::<Value, _>(Error::new(ErrorKind::InvalidOperation, message))
        });

        let turns = system.map(|system| ("system", system)).into_iter().chain([("user", user)]);
        let messages: Vec<Value> = turns.map(|(role, content)| context! { role, content }).collect();
        let inputs = context! {
            messages,
            tools => (),
            add_generation_prompt => true,
            enable_thinking => think,
            bos_token => self.bos.as_str(),
            eos_token => self.eos.as_str(),
        };
        environment.render_named_str("template", &without_generation_tags(&self.source), inputs)
    }
}

/// transformers has a block that marks the assistant's text for training. It renders as its content.
fn without_generation_tags(source: &str) -> String {
    ["{% ", "{%- "].iter().fold(source.to_owned(), |source, open| {
        let source = source.replace(&format!("{open}generation "), &format!("{open}if true "));
        source.replace(&format!("{open}endgeneration "), &format!("{open}endif "))
    })
}

/// The local time, which Llama 3.2 and others put in their system message.
fn strftime_now(format: &str) -> String {
    let format = CString::new(format).unwrap_or_default();
    let mut text = [0_u8; 256];
    // SAFETY: all zeros are a valid `tm`, the format ends in a NUL, and `strftime` is told the buffer's true size.
    let length = unsafe {
        let mut now: libc::tm = std::mem::zeroed();
        libc::localtime_r(&libc::time(std::ptr::null_mut()), &mut now);
        libc::strftime(text.as_mut_ptr().cast(), text.len(), format.as_ptr(), &now)
    };
    String::from_utf8_lossy(&text[..length]).into_owned()
}
