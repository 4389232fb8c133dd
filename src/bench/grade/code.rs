//! Turns an answer to a HumanEval problem into the program that tests it.

use serde::Serialize;

const FENCE: &str = "```";
/// Where a model that continues the stub has gone on to something else.
const BODY_ENDS: [&str; 7] = ["\ndef ", "\nclass ", "\nif ", "\nprint", "\nassert ", "\n#", "\n```"];

#[derive(Clone, Serialize)]
pub struct Tests {
    /// Imports, helpers, and the function's signature and docstring.
    pub stub: String,
    pub entry_point: String,
    /// Defines `check(candidate)`.
    pub test: String,
}

impl Tests {
    /// Pieces of Python to run in order, in one module. The answer may be the whole function, or only its body.
    pub(super) fn program(&self, answer: &str) -> Vec<String> {
        let signature = format!("def {}(", self.entry_point);
        let defines = |code: &str| code.lines().any(|line| line.starts_with(&signature));
        let is_body = |code: &str| code.trim_start_matches(['\r', '\n']).starts_with([' ', '\t']);
        let blocks = fenced_blocks(answer);
        let whole = blocks.iter().rfind(|block| defines(block));
        let code = whole.or(blocks.first().filter(|_| !is_body(answer))).map_or(answer, String::as_str);
        let mut pieces = if whole.is_none() && is_body(code) {
            let end = BODY_ENDS.iter().filter_map(|end| code.find(end)).min().unwrap_or(code.len());
            vec![format!("{}{}", self.stub, &code[..end])]
        } else {
            vec![self.stub.clone(), code.to_owned()]
        };
        pieces.push(format!("{}\ncheck({})", self.test, self.entry_point));
        pieces
    }
}

/// The code in each Markdown fence, less the fence's own indentation. The last may be unclosed.
fn fenced_blocks(text: &str) -> Vec<String> {
    let (mut blocks, mut lines) = (Vec::new(), text.lines());
    while let Some(opening) = lines.find(|line| line.contains(FENCE) && line.matches(FENCE).count() == 1) {
        let margin = &opening[..opening.len() - opening.trim_start().len()];
        let code = lines.by_ref().take_while(|line| !line.trim_start().starts_with(FENCE));
        blocks.push(code.flat_map(|line| [line.strip_prefix(margin).unwrap_or(line), "\n"]).collect());
    }
    blocks
}
