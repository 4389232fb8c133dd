//! The public sets: where they come from, and how published benchmarks word their prompts.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use sha2::{Digest, Sha256};

use super::grade::{Key, Tests};
use super::jsonl::{self, MAX_PROMPT_BYTES, Object};
use crate::hub;
use crate::support::{Monitor, dirs, disk, plain_text, refuse};

/// Several times the largest set.
const MAX_DOWNLOAD_BYTES: u64 = 4 << 20;

/// Whose wording the prompts of a public set take.
#[derive(Clone, Copy, Debug, Default, PartialEq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Style {
    #[default]
    Dflash,
    Lucebox,
}

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Published {
    Humaneval,
    Math500,
    Gsm8k,
}

struct Origin {
    name: &'static str,
    credit: &'static str,
    /// One that starts with a slash is on the Hugging Face hub, or on the user's mirror of it.
    address: &'static str,
    /// Of the unpacked file.
    sha256: &'static str,
}

impl Published {
    fn origin(self) -> Origin {
        match self {
            Self::Humaneval => Origin {
                name: "humaneval",
                credit: "HumanEval, by Chen et al. 2021 (arXiv:2107.03374), MIT licence",
                address: "https://github.com/openai/human-eval/raw/master/data/HumanEval.jsonl.gz",
                sha256: "1d49078ba3e2b196b9344535bef34a43021f038fad9561d6ee7c53450609a6a2",
            },
            Self::Math500 => Origin {
                name: "math500",
                credit: "MATH-500, by Hendrycks et al. 2021 and Lightman et al. 2023 (arXiv:2305.20050), MIT licence",
                address: "/datasets/HuggingFaceH4/MATH-500/resolve/6e4ed1a2a79af7d8630a6b768ec859cb5af4d3be/test.jsonl",
                sha256: "35dc41080a3680858b27fa7e0533d2d547825316fc5dafe5d316f4ccc5a06132",
            },
            Self::Gsm8k => Origin {
                name: "gsm8k",
                credit: "GSM8K, by Cobbe et al. 2021 (arXiv:2110.14168), MIT licence",
                address: "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/test.jsonl",
                sha256: "3730d312f6e3440559ace48831e51066acaca737f6eabec99bccb9e4b3c39d14",
            },
        }
    }

    pub fn name(self) -> &'static str {
        self.origin().name
    }

    /// The name and the bytes of the set's file: from `data_dir` if there is one, else cached or downloaded.
    pub(super) fn read(self, data_dir: Option<&Path>, monitor: &dyn Monitor) -> Result<(String, Vec<u8>)> {
        let origin = self.origin();
        let name = origin.name;
        let Some(folder) = data_dir else { return Ok((name.to_owned(), origin.obtain(monitor)?)) };
        let paths = ["jsonl", "jsonl.gz"].map(|suffix| folder.join(format!("{name}.{suffix}")));
        let Some(path) = paths.iter().find(|path| path.exists()) else {
            refuse!("--data-dir {} holds neither {name}.jsonl nor {name}.jsonl.gz", folder.display());
        };
        let bytes = jsonl::read(path, MAX_PROMPT_BYTES)?;
        if plain_text::decode(&bytes).is_ok_and(|text| !origin.matches(text.as_bytes())) {
            monitor.notice(&format!("{} is not the published file, so its scores may not compare", path.display()));
        }
        Ok((path.display().to_string(), bytes))
    }

    /// A row's own id, its prompt, and what its answer is graded against.
    pub(super) fn problem(self, row: &Object, style: Style) -> Result<(Option<Value>, String, Key)> {
        const REASON: &str = "Please reason step by step, and put your final answer within \\boxed{}.";
        const SOLVE: &str = "Write a solution to the following problem and make sure that it passes the tests:";
        let field = |name| jsonl::text(row, name);
        let prompt = match (self, style) {
            (Self::Humaneval, Style::Dflash) => format!("{SOLVE}\n```python\n{}\n```", field("prompt")?),
            (Self::Humaneval, Style::Lucebox) => field("prompt")?.to_owned(),
            (Self::Math500, Style::Dflash) => format!("{}\n{REASON}", field("problem")?),
            (Self::Math500, Style::Lucebox) => {
                format!("Problem: {}\nSolution: Put your final answer in \\boxed{{}}.\n", field("problem")?)
            }
            (Self::Gsm8k, Style::Dflash) => format!("{}\n{REASON}", field("question")?),
            (Self::Gsm8k, Style::Lucebox) => format!("Question: {}\nAnswer: ", field("question")?),
        };
        Ok(match self {
            Self::Humaneval => {
                let (stub, entry_point, test) =
                    (field("prompt")?.into(), field("entry_point")?.into(), field("test")?.into());
                (Some(field("task_id")?.into()), prompt, Key::Tests(Tests { stub, entry_point, test }))
            }
            Self::Math500 | Self::Gsm8k => {
                let key = Key::from_answer(row, self == Self::Gsm8k)?.context("there is no \"answer\" field")?;
                (jsonl::scalar(row, "unique_id")?.cloned(), prompt, key)
            }
        })
    }
}

impl Origin {
    fn matches(&self, bytes: &[u8]) -> bool {
        format!("{:x}", Sha256::digest(bytes)) == self.sha256
    }

    fn obtain(&self, monitor: &dyn Monitor) -> Result<Vec<u8>> {
        let Self { name, credit, sha256, .. } = self;
        let path = dirs::cache()?.join("sets").join(format!("{name}.jsonl"));
        match fs::read(&path) {
            Ok(bytes) if self.matches(&bytes) => return Ok(bytes),
            Ok(_) => monitor.notice(&format!("{} is damaged", path.display())),
            Err(_) => {}
        }
        let advice = format!("put {name}.jsonl in a folder and name that with --data-dir");
        if dirs::offline() {
            refuse!("{name} is not cached, and HF_HUB_OFFLINE forbids a download; {advice}");
        }
        monitor.notice(&format!("downloading {credit}"));
        let download = || {
            let bytes = jsonl::unpack(hub::fetch(self.address, MAX_DOWNLOAD_BYTES, monitor)?, MAX_DOWNLOAD_BYTES)?;
            ensure!(self.matches(&bytes), "what came does not have the SHA-256 {sha256}, and was discarded");
            Ok(bytes)
        };
        let bytes = download().with_context(|| format!("cannot download {name} (to do without, {advice})"))?;
        if let Err(error) = disk::write_atomically(&path, &bytes) {
            monitor.notice(&format!("cannot keep {}: {error}", path.display()));
        }
        Ok(bytes)
    }
}
