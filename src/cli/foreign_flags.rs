//! Flags of llama.cpp and Ollama that we spell otherwise.
//!
//! The parser would read `-hf` as `-h -f` and print help, and `-md` as the model `d`, so these are caught before it.

use std::ffi::OsString;

use clap::{Arg, Command};

/// Their spellings, the long flag of ours that a command must have for the advice to apply, and the advice.
const FOREIGN: &[(&[&str], &str, &str)] = &[
    (&["-hf", "-hfr", "--hf-repo"], "model", "write -m hf:owner/repo:Q4_K_M"),
    (&["-hf", "-hfr", "--hf-repo"], "", "name the model as hf:owner/repo:Q4_K_M"),
    (&["-hff", "--hf-file", "-mu", "--model-url"], "model", "write -m hf:owner/repo/file.gguf"),
    (&["-hfd", "-hfrd", "--hf-repo-draft"], "draft", "write --draft hf:owner/repo:Q8_0"),
    (&["-md", "--model-draft"], "draft", "write --draft FILE"),
    (
        &["-ngl", "--gpu-layers", "--n-gpu-layers"],
        "split",
        "layers go to the GPU by themselves; to choose how many, write --device cuda:0,cpu --split N,M",
    ),
    (
        &["-ngld", "--gpu-layers-draft", "--n-gpu-layers-draft", "-devd", "--device-draft"],
        "draft-device",
        "write --draft-device",
    ),
    (&["-dev", "-mg", "--main-gpu"], "device", "write --device, such as --device cuda:0"),
    (&["-ts", "--tensor-split", "-sm", "--split-mode"], "split", "write --device cuda:0,cuda:1 --split N,M"),
    (&["-ctk", "-ctv", "--cache-type-k", "--cache-type-v"], "kv-type", "write --kv-type, which sets both"),
    (
        &["-cmoe", "--cpu-moe", "-ncmoe", "--n-cpu-moe"],
        "expert-cache",
        "experts are placed by themselves; see --expert-cache",
    ),
    (&["--ctx-size"], "ctx", "write --ctx or -c"),
    (&["--predict", "--n-predict"], "max-tokens", "write --max-tokens or -n"),
    (&["-tb", "--threads-batch", "-td", "--threads-draft"], "threads", "write --threads, which serves for all work"),
    (&["--draft-max", "--draft-n"], "budget", "write --budget, or leave the choice to auto"),
    (&["-sys", "--system-prompt"], "system", "write --system"),
    (&["--reasoning-budget", "--thinking-budget"], "think-budget", "write --think-budget"),
    (&["--reasoning-effort"], "effort", "write --effort"),
    (&["-s"], "seed", "write --seed"),
    (&["-r", "--reverse-prompt"], "stop", "write --stop"),
    (&["-no-cnv", "--no-conversation"], "raw", "write --raw"),
    (&["-cnv", "--conversation", "-i", "--interactive"], "model", "use `draftree chat`"),
    (&["-j", "-jf", "--json-schema-file", "--format"], "json-schema", "write --json-schema FILE"),
    (&["--chat-template-file"], "chat-template", "write --chat-template FILE"),
    (&["--lora", "--lora-scaled"], "model", "merge the adapter into its base with llama.cpp's llama-export-lora"),
    (&["--jinja"], "model", "leave it out: the model's own template is always used"),
    (&["-fa", "--flash-attn"], "model", "leave it out: attention always works in tiles"),
];

/// Says what to write in place of the first foreign flag among `words`, which follow the program's name.
pub fn check(program: &Command, words: impl IntoIterator<Item = OsString>) -> Result<(), String> {
    let mut words = words.into_iter().map(|word| word.to_string_lossy().into_owned()).take_while(|word| word != "--");
    let Some(first) = words.next() else { return Ok(()) };
    let Some(command) = program.find_subcommand(&first) else { return check_word(program, &first) };
    while let Some(word) = words.next() {
        match own_flag(command, &word) {
            // The next word is this flag's text, whatever it looks like.
            Some(flag) if flag.is_allow_hyphen_values_set() => drop(words.next()),
            Some(_) => {}
            None => check_word(command, &word)?,
        }
    }
    Ok(())
}

fn check_word(command: &Command, word: &str) -> Result<(), String> {
    let flag = word.split('=').next().unwrap_or(word);
    let applies = |ours: &str| ours.is_empty() || own_flag(command, &format!("--{ours}")).is_some();
    let is_foreign = own_flag(command, flag).is_none();
    match FOREIGN.iter().find(|(spellings, ours, _)| is_foreign && spellings.contains(&flag) && applies(ours)) {
        Some((.., advice)) => Err(format!("{flag} is not a flag of draftree; {advice}")),
        // Help and exit code 0 would pass for success.
        None if flag.starts_with("-h") && !matches!(flag, "-h" | "-help") => {
            Err(format!("{flag} is not a flag of draftree"))
        }
        None => Ok(()),
    }
}

fn own_flag<'a>(command: &'a Command, word: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|flag| {
        let longs = flag.get_long().into_iter().chain(flag.get_all_aliases().unwrap_or_default());
        let mut spellings =
            longs.map(|long| format!("--{long}")).chain(flag.get_short().map(|short| format!("-{short}")));
        spellings.any(|spelling| spelling == word)
    })
}
