//! What is fixed for the life of an engine.

use std::fmt;
use std::str::FromStr;

use anyhow::Result;

use crate::backend::{Arithmetic, CacheType, Checks, MAX_SLOTS};
use crate::decode::Budget;
use crate::hub::DEFAULT_MODEL;
use crate::support::refuse;
use crate::support::setting::{DEVICE, PARALLEL, SPLIT, THREADS};

const MAX_THREADS: usize = 1024;

/// A device, written `auto`, `cpu` or `cuda:N`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DeviceName {
    /// For a target, one GPU if the pair fits, else several, else the GPUs with weights streamed from host memory. For a draft, the device of the output matrix.
    #[default]
    Auto,
    Cpu,
    Cuda(usize),
}

impl DeviceName {
    pub(crate) fn is_gpu(self) -> bool {
        matches!(self, Self::Cuda(_))
    }
}

impl FromStr for DeviceName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            other => (other.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda))
                .ok_or("expected auto, cpu or cuda:N"),
        }
    }
}

impl fmt::Display for DeviceName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => formatter.write_str("auto"),
            Self::Cpu => formatter.write_str("cpu"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

/// Which models to load, and where. Start from [`Setup::default`], which is the default pair on the best device.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Setup {
    /// A name in `models.toml`, a GGUF file, or `hf:owner/repo/file.gguf`.
    pub model: String,
    /// The same, a checkpoint's folder, `mtp`, `ngram` or `none`. By default, the model's partner; with none, its
    /// MTP head; with none, `ngram`.
    pub draft: Option<String>,
    /// Keys and values that replace those in the draft's file.
    pub draft_set: Vec<(String, String)>,
    /// The source of a Jinja template to use in place of the model's own.
    pub chat_template: Option<String>,
    /// The largest budget that a request may use.
    pub budget: Budget,
    /// The most runs that share a pass, from 1 to 64. Each takes a slot of recurrent state, and they share the context's pages.
    pub parallel: usize,
    /// The devices that take the target's layers, in order.
    pub devices: Vec<DeviceName>,
    /// The layers for each of them. If empty, by free memory.
    pub split: Vec<usize>,
    pub draft_device: DeviceName,
    /// The precision of cached keys and values.
    pub cache_type: CacheType,
    /// The arithmetic of a prompt's matmuls on a GPU. By default, int8 wherever that applies.
    pub prefill: Option<Arithmetic>,
    /// CPU threads. By default, the cores that we may use.
    pub threads: Option<usize>,
    /// The most bytes for each GPU entry. By default, what is free.
    pub max_memory: Option<u64>,
    /// The bytes for routed experts on each GPU entry. By default, what is left there.
    pub expert_cache: Option<u64>,
    pub(crate) checks: Checks,
    /// Forces a set of kernels by name.
    pub(crate) kernels: Option<String>,
    /// Makes each GPU stand in for the card of the table with this name.
    pub(crate) card: Option<String>,
    /// Makes a dry plan compile its kernels, and have the driver check each launch.
    pub(crate) rehearses: bool,
    /// Stands in for the memory that the machine has.
    pub(crate) host_memory: Option<u64>,
    /// Makes each card stream all but at most so many bytes of its layers' dense matrices, even if they would fit.
    pub(crate) resident_weights: Option<u64>,
    /// The tokens of the longest prompt, if all are known beforehand. No work space is then kept for larger passes.
    pub(crate) longest_prompt: Option<usize>,
    /// Replaces the usual size of a prompt's passes.
    pub(crate) prefill_rows: Option<usize>,
    /// Keeps room for trees even with no draft, for a script.
    pub(crate) scripted: bool,
    /// The program and arguments that check new kernels in a process of their own. With none, it is done in this one.
    pub(crate) self_test_command: Vec<String>,
}

impl Default for Setup {
    fn default() -> Self {
        Self {
            model: DEFAULT_MODEL.to_owned(),
            draft: None,
            draft_set: Vec::new(),
            chat_template: None,
            budget: Budget::Auto,
            parallel: 1,
            devices: vec![DeviceName::Auto],
            split: Vec::new(),
            draft_device: DeviceName::Auto,
            cache_type: CacheType::default(),
            prefill: None,
            threads: None,
            max_memory: None,
            expert_cache: None,
            checks: Checks::default(),
            kernels: None,
            card: None,
            rehearses: false,
            host_memory: None,
            resident_weights: None,
            longest_prompt: None,
            prefill_rows: None,
            scripted: false,
            self_test_command: Vec::new(),
        }
    }
}

impl Setup {
    pub(crate) fn declines_draft(&self) -> bool {
        self.draft.as_deref() == Some("none")
    }

    pub(super) fn is_plain(&self) -> bool {
        self.declines_draft() || self.budget == Budget::Nodes(0)
    }

    /// Refuses what is wrong whatever the files hold.
    pub(super) fn check(&self) -> Result<()> {
        let (devices, parts) = (self.devices.len(), self.split.len());
        if devices == 0 || devices > 1 && self.devices.contains(&DeviceName::Auto) {
            refuse!("{DEVICE} takes auto by itself, or a list of cpu and cuda:N");
        }
        if parts > 0 && parts != devices {
            let split = comma_list(&self.split);
            refuse!("{SPLIT} {split} needs one number for each device, but {DEVICE} lists {devices}, not {parts}");
        }
        if self.split.contains(&0) {
            refuse!("{SPLIT} gives a device no layers; leave that device out of {DEVICE}");
        }
        if !(1..=MAX_SLOTS).contains(&self.parallel) {
            refuse!("{PARALLEL} {} is out of range: it must be 1 to {MAX_SLOTS}", self.parallel);
        }
        if let Some(threads) = self.threads.filter(|threads| !(1..=MAX_THREADS).contains(threads)) {
            refuse!("{THREADS} {threads} is out of range: it must be 1 to {MAX_THREADS}");
        }
        Ok(())
    }
}

pub fn comma_list(items: &[impl ToString]) -> String {
    items.iter().map(ToString::to_string).collect::<Vec<_>>().join(",")
}
