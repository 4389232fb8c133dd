//! The flags that choose the prompts of `bench` and `tune`.

use std::num::NonZero;
use std::path::PathBuf;

use anyhow::Result;

use crate::bench::Style;
use crate::bench::sets::{self, QUICK, Set, Sources};
use crate::support::{Monitor, refuse};

#[derive(clap::Args)]
pub struct SetFlags {
    /// quick, edit, humaneval, math500, gsm8k, or a JSON Lines file with a prompt field
    #[arg(value_name = "SET", default_value = QUICK)]
    sets: Vec<PathBuf>,
    /// A folder that holds SET.jsonl or SET.jsonl.gz, in place of a download
    #[arg(long, value_name = "DIR", help_heading = "Sets")]
    data_dir: Option<PathBuf>,
    /// Take the first N prompts of each set, after any --shuffle
    #[arg(long, value_name = "N", help_heading = "Sets")]
    pub limit: Option<NonZero<usize>>,
    /// Shuffle each set with this seed
    #[arg(long, value_name = "SEED", help_heading = "Sets")]
    pub shuffle: Option<u64>,
    /// Whose wording the public sets take [default: dflash]
    #[arg(long, value_name = "STYLE", ignore_case = true, help_heading = "Sets")]
    pub prompt_style: Option<Style>,
}

impl SetFlags {
    pub fn load(&self, monitor: &dyn Monitor) -> Result<Vec<Set>> {
        let sources = Sources { data_dir: self.data_dir.as_deref(), style: self.prompt_style.unwrap_or_default() };
        let mut loaded: Vec<Set> = Vec::new();
        for given in &self.sets {
            let mut set = Set::load(given, sources, monitor)?;
            if loaded.iter().any(|known| known.name == set.name) {
                refuse!("two sets are named {}; a file's set takes the name of the file", set.name);
            }
            set.select(self.shuffle, self.limit.map(NonZero::get));
            loaded.push(set);
        }
        if self.sets.iter().all(|given| sets::published(given).is_none()) {
            let flags = [("--data-dir", self.data_dir.is_some()), ("--prompt-style", self.prompt_style.is_some())];
            for (flag, _) in flags.iter().filter(|(_, given)| *given) {
                monitor.notice(&format!("{flag} has no effect without humaneval, math500 or gsm8k"));
            }
        }
        Ok(loaded)
    }
}
