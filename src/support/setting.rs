//! How a message names a setting: by its field for a program that uses the library, and by its flag on the command line.

use std::fmt;
use std::sync::atomic::{AtomicBool, Ordering};

/// A process either is the command line or is not, so this need not be passed to every message.
static NAMES_FLAGS: AtomicBool = AtomicBool::new(false);

/// From now on, messages name flags.
pub fn name_flags() {
    NAMES_FLAGS.store(true, Ordering::Relaxed);
}

pub struct Setting {
    field: &'static str,
    flag: &'static str,
}

impl fmt::Display for Setting {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if NAMES_FLAGS.load(Ordering::Relaxed) { self.flag } else { self.field })
    }
}

pub const MODEL: Setting = Setting { field: "Setup::model", flag: "--model" };
pub const DRAFT: Setting = Setting { field: "Setup::draft", flag: "--draft" };
pub const DRAFT_SET: Setting = Setting { field: "Setup::draft_set", flag: "--draft-set" };
pub const CHAT_TEMPLATE: Setting = Setting { field: "Setup::chat_template", flag: "--chat-template" };
pub const BUDGET: Setting = Setting { field: "budget", flag: "--budget" };
pub const DEVICE: Setting = Setting { field: "Setup::devices", flag: "--device" };
pub const SPLIT: Setting = Setting { field: "Setup::split", flag: "--split" };
pub const DRAFT_DEVICE: Setting = Setting { field: "Setup::draft_device", flag: "--draft-device" };
pub const KV_TYPE: Setting = Setting { field: "Setup::cache_type", flag: "--kv-type" };
pub const PREFILL: Setting = Setting { field: "Setup::prefill", flag: "--prefill" };
pub const THREADS: Setting = Setting { field: "Setup::threads", flag: "--threads" };
pub const MAX_MEMORY: Setting = Setting { field: "Setup::max_memory", flag: "--max-memory" };
pub const EXPERT_CACHE: Setting = Setting { field: "Setup::expert_cache", flag: "--expert-cache" };
pub const CTX: Setting = Setting { field: "context", flag: "--ctx" };
pub const MAX_TOKENS: Setting = Setting { field: "Request::max_tokens", flag: "--max-tokens" };
pub const LOGPROBS: Setting = Setting { field: "Request::logprobs", flag: "--logprobs" };
pub const STOP: Setting = Setting { field: "Request::stop", flag: "--stop" };
pub const CHAIN: Setting = Setting { field: "Request::chain", flag: "--chain" };
pub const TEMPERATURE: Setting = Setting { field: "Sampling::temperature", flag: "--temperature" };
pub const TOP_P: Setting = Setting { field: "Sampling::top_p", flag: "--top-p" };
pub const MIN_P: Setting = Setting { field: "Sampling::min_p", flag: "--min-p" };
pub const RAW: Setting = Setting { field: "Prompt::Raw", flag: "--raw" };
pub const THINK: Setting = Setting { field: "think", flag: "--think" };
pub const SYSTEM: Setting = Setting { field: "system", flag: "--system" };
pub const PARALLEL: Setting = Setting { field: "Setup::parallel", flag: "--parallel" };
