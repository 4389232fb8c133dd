//! The flags that say which models run where.

use std::sync::Arc;

use anyhow::Result;
use bytesize::ByteSize;

pub use super::answer_flags::AnswerFlags;
use crate::backend::{Arithmetic, CacheType, Checks, Defect, FaultInjector, MAX_PREFILL_ROWS, MAX_ROWS};
use crate::chat::{MAX_TEMPLATE_BYTES, TEMPLATE_STACK_BYTES};
use crate::decode::Budget;
use crate::engine::{DeviceName, Engine, Setup};
use crate::hub::DEFAULT_MODEL;
use crate::support::{plain_text, system};

#[derive(clap::Args, PartialEq)]
pub struct ModelFlags {
    /// A name that `draftree models` lists, a GGUF file, hf:owner/repo:Q4_K_M, or a model of Ollama's
    #[arg(short, long, default_value = DEFAULT_MODEL, help_heading = "Models")]
    model: String,
    /// The same, a checkpoint's folder, mtp, ngram or none [default: the model's partner, else its MTP head, else ngram]
    #[arg(short, long, help_heading = "Models")]
    draft: Option<String>,
    /// Replace a value that the draft's file has wrong or lacks, such as rope.freq_base=1e7
    #[arg(long, value_name = "KEY=VALUE", value_parser = key_and_value, help_heading = "Models")]
    draft_set: Vec<(String, String)>,
    /// A Jinja chat template to use in place of the model's own
    #[arg(long, value_name = "FILE", value_parser = template_source, help_heading = "Models")]
    chat_template: Option<String>,
    /// Prompt and new tokens together at most [default: both, within the model's limit]
    #[arg(short, long, value_name = "TOKENS", help_heading = "Models")]
    pub ctx: Option<usize>,

    /// auto, cpu or cuda:N, or a list of them to spread the layers over
    #[arg(long, value_name = "A,B", default_value = "auto", value_parser = list::<DeviceName>, help_heading = "Devices")]
    device: List<DeviceName>,
    /// Layers for each device of that list [default: by free memory]
    #[arg(long, value_name = "N,M", value_parser = list::<usize>, help_heading = "Devices")]
    split: Option<List<usize>>,
    /// The draft's device; auto is that of the target's output matrix
    #[arg(long, value_name = "DEVICE", default_value = "auto", help_heading = "Devices")]
    draft_device: DeviceName,
    /// Precision of cached keys and values: f16, q8_0 or q4_0, or one for each, as in q8_0,q4_0
    #[arg(long, value_name = "K[,V]", default_value = "f16", help_heading = "Devices")]
    kv_type: CacheType,
    /// The arithmetic of a prompt's matmuls on a GPU [default: int8 where it applies]
    #[arg(long, value_name = "TYPE", help_heading = "Devices")]
    prefill: Option<Arithmetic>,
    /// CPU threads [default: the cores we may use]
    #[arg(short, long, value_name = "N", help_heading = "Devices")]
    threads: Option<usize>,
    /// Cap for each GPU entry of --device, such as 7.5GiB [default: what is free]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Devices")]
    max_memory: Option<u64>,
    /// Room for routed experts on each GPU entry; the others wait in host memory [default: what is left]
    #[arg(long, value_name = "SIZE", value_parser = size, help_heading = "Devices")]
    expert_cache: Option<u64>,

    /// Fill fresh memory with NaN bits
    #[arg(long, hide = true)]
    poison: bool,
    /// Time each GPU kernel, and print the table at the end
    #[arg(long, hide = true)]
    profile: bool,
    /// Force a set of kernels
    #[arg(long, value_name = "NAME", hide = true)]
    kernels: Option<String>,
    /// Choose kernels, tile and plan as this card of the table would, such as rtx3060
    #[arg(long, value_name = "NAME", hide = true)]
    card: Option<String>,
    /// With --dry-run, compile the plan's kernels and have the driver check each launch
    #[arg(long, hide = true)]
    rehearse: bool,
    /// Plan as if the machine had this much memory
    #[arg(long, value_name = "SIZE", value_parser = size, hide = true)]
    host_memory: Option<u64>,
    /// Read prompts at most so many tokens at a time
    #[arg(long, value_name = "N", value_parser = pass_rows, hide = true)]
    prefill_rows: Option<usize>,
    /// Pass rows between GPUs through pinned host memory
    #[arg(long, hide = true)]
    no_peer_copies: bool,
    /// Stream all but at most this much of the layers' dense matrices, even if they would fit
    #[arg(long, value_name = "SIZE", value_parser = size_or_zero, hide = true)]
    resident_weights: Option<u64>,
    /// Upload each streamed matrix so many more times, as if the bus were slower
    #[arg(long, value_name = "N", default_value_t = 0, hide = true)]
    upload_repeats: usize,
    /// Refuse to pin host memory for experts and streamed weights
    #[arg(long, hide = true)]
    no_pinning: bool,
    /// Make the Nth allocation of any kind find no memory
    #[arg(long, value_name = "N", hide = true)]
    fail_allocation: Option<usize>,
    /// Make the measurement of the budget's costs find no memory
    #[arg(long, hide = true)]
    fail_measurement: bool,
    /// Make the Nth pass on a GPU write to an illegal address
    #[arg(long, value_name = "N", hide = true)]
    crash_in_pass: Option<usize>,
    /// Give every set of GPU kernels but the portable one this defect
    #[arg(long, value_name = "DEFECT", hide = true)]
    break_kernels: Option<Defect>,
}

impl ModelFlags {
    pub fn setup(&self, budget: Budget, scripted: bool) -> Setup {
        Setup {
            model: self.model.clone(),
            draft: self.draft.clone(),
            draft_set: self.draft_set.clone(),
            chat_template: self.chat_template.clone(),
            budget,
            parallel: 1,
            devices: self.device.clone(),
            split: self.split.clone().unwrap_or_default(),
            draft_device: self.draft_device,
            cache_type: self.kv_type,
            prefill: self.prefill,
            threads: self.threads,
            max_memory: self.max_memory,
            expert_cache: self.expert_cache,
            checks: Checks {
                poison: self.poison,
                profile: self.profile,
                no_peer_copies: self.no_peer_copies,
                no_pinning: self.no_pinning,
                upload_repeats: self.upload_repeats,
                host_memory: self.host_memory.map(|bytes| Arc::new(bytes.into())),
                allocation: FaultInjector::at(self.fail_allocation),
                fail_measurement: self.fail_measurement,
                pass: FaultInjector::at(self.crash_in_pass),
                defect: self.break_kernels,
            },
            kernels: self.kernels.clone(),
            card: self.card.clone(),
            rehearses: self.rehearse,
            resident_weights: self.resident_weights,
            host_memory: self.host_memory,
            longest_prompt: None,
            prefill_rows: self.prefill_rows,
            scripted,
            self_test_command: ["/proc/self/exe", "doctor", "--trial"].map(str::to_owned).into(),
        }
    }
}

#[derive(clap::Args)]
pub struct CacheFlags {
    /// Host memory for conversations; 0 makes every request cold [default: a quarter of what is free]
    #[arg(long, value_name = "SIZE", value_parser = size_or_zero, help_heading = "Devices")]
    cache_memory: Option<u64>,
}

impl CacheFlags {
    /// What is free is known only once the models have been loaded.
    pub fn apply(&self, engine: &mut Engine) {
        let wanted = self.cache_memory.or(system::free_bytes().map(|free| free / 4)).unwrap_or(1 << 30);
        // Requests need room too, and a template needs a stack, so the cache gets half of what that leaves.
        let most =
            system::room_within_ulimit().map_or(u64::MAX, |room| room.saturating_sub(TEMPLATE_STACK_BYTES as u64) / 2);
        if wanted > most && (self.cache_memory.is_some() || most == 0) {
            engine.monitor().notice(&format!("the cache takes only {}, to keep within ulimit", ByteSize(most)));
        }
        engine.set_cache_memory(wanted.min(most));
    }
}

/// Under its own name, clap takes a `Vec` for one value, so that a repeated flag replaces the list and does not extend it.
type List<T> = Vec<T>;

fn list<T: std::str::FromStr<Err: ToString>>(text: &str) -> Result<List<T>, String> {
    text.split(',').map(|item| item.trim().parse().map_err(|error: T::Err| error.to_string())).collect()
}

fn template_source(path: &str) -> Result<String> {
    plain_text::read(path.as_ref(), MAX_TEMPLATE_BYTES as u64)
}

fn pass_rows(text: &str) -> Result<usize, String> {
    let is_possible = |rows: &usize| rows.is_power_of_two() && (MAX_ROWS..=MAX_PREFILL_ROWS).contains(rows);
    let rows = text.parse().ok().filter(is_possible);
    rows.ok_or_else(|| format!("expected a power of two from {MAX_ROWS} to {MAX_PREFILL_ROWS}"))
}

fn key_and_value(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

fn size(text: &str) -> Result<u64, &'static str> {
    size_or_zero(text)
        .ok()
        .filter(|&bytes| bytes > 0)
        .ok_or("expected a size above zero, such as 7.5GiB, 8GB or 512MiB")
}

/// GB and the like count in thousands, and GiB in 1024s.
fn size_or_zero(text: &str) -> Result<u64, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    // For us a bare G counts in 1024s, as in most tools, and a number with no unit may have a fraction.
    let rest_of_unit = match text.chars().last() {
        Some('k' | 'm' | 'g' | 't' | 'p' | 'e') => "ib",
        Some('0'..='9' | '.') => "b",
        _ => "",
    };
    let size = format!("{}{rest_of_unit}", text.strip_prefix('+').unwrap_or(&text)).parse::<ByteSize>();
    size.map(|size| size.as_u64()).or(Err("expected a size, such as 7.5GiB, 8GB or 512MiB"))
}

#[cfg(test)]
mod tests {
    #[test]
    fn sizes_are_read_in_their_own_units() {
        let sizes = [("7.5GiB", 15 << 29), ("8 GB", 8_000_000_000), ("512m", 512 << 20), ("1kB", 1000), ("77", 77)];
        let unusual =
            [(".5G", 1 << 29), ("+2 Ki", 2048), ("3.t", 3 << 40), (" 9.9 ", 9), ("5b", 5), ("1.5TB", 15e11 as u64)];
        for (text, bytes) in sizes.into_iter().chain(unusual) {
            assert_eq!(super::size(text), Ok(bytes), "{text}");
        }
        for text in ["", "GiB", "0GiB", "-1GiB", "7,5GiB", "1 pint", "nan", "1GiBs"] {
            assert!(super::size(text).is_err(), "{text}");
        }
    }
}
