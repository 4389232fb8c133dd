//! `draftree run`.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::Terminal;

#[derive(clap::Args)]
pub struct Arguments {}

pub fn run(_arguments: Arguments, _terminal: &Arc<Terminal>) -> Result<()> {
    bail!("no back end is available")
}
