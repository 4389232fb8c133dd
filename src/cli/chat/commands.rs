//! What a typed line asks for.

use anyhow::Result;

use crate::chat::{Conversation, EFFORTS, Role};
use crate::cli::conversation_file;
use crate::support::{Monitor, dirs, refuse};

const HELP: &str = "\
/think       turn reasoning on or off; it also takes on, off, a level such as low, or a budget of tokens
/retry       answer the last question again
/undo        take back the last turn
/clear       start over, with the same system message
/trim        forget the older half of the turns
/save FILE   write the conversation; run --messages reads it too
/load FILE   go on with a saved conversation
/quit        leave, as Ctrl-D does
Ctrl-C ends an answer. Alt-Enter or Ctrl-J starts a new line, and pasted lines
stay together. To send a message that looks like a command, start it with //.";

pub enum Command<'a> {
    Say(&'a str),
    Retry,
    Quit,
    /// Its name without the slash, and what follows.
    Named(&'a str, &'a str),
}

impl<'a> Command<'a> {
    /// Only one line that starts with a slash and a word is a command. A path or a comment in code is not.
    pub fn parse(line: &'a str) -> Self {
        let Some(rest) = line.strip_prefix('/').filter(|rest| !rest.trim_end().contains('\n')) else {
            return Self::Say(line);
        };
        let (name, argument) = rest.trim_end().split_once(' ').unwrap_or((rest.trim_end(), ""));
        let is_word =
            |name: &str| !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'?');
        match name {
            "quit" | "exit" | "bye" => Self::Quit,
            "retry" if argument.is_empty() => Self::Retry,
            _ if is_word(name) => Self::Named(name, argument.trim()),
            _ if name.strip_prefix('/').is_some_and(is_word) => Self::Say(rest),
            _ => Self::Say(line),
        }
    }
}

/// What the commands change.
pub struct State {
    pub conversation: Conversation,
    pub think_budget: Option<usize>,
}

impl State {
    /// Does what a named command asks, and says what it did.
    pub fn apply(&mut self, name: &str, argument: &str, monitor: &dyn Monitor) -> Result<String> {
        let (turns, end) = (turn_starts(&self.conversation), self.conversation.messages.len());
        let path = dirs::expand_home(argument.trim_matches(['"', '\'']).into());
        let forgotten = match (name, argument) {
            ("help" | "?", _) => return Ok(HELP.to_owned()),
            ("think", _) => return self.think(argument),
            ("save" | "load", "") => refuse!("/{name} needs the name of a file"),
            ("save", _) => {
                let copy = conversation_file::write(&path, &self.conversation)?;
                let copy = copy.map(|copy| format!("; what the file held before is now in {}", copy.display()));
                return Ok(format!("saved {}{}", count(turns.len()), copy.unwrap_or_default()));
            }
            ("load", _) => {
                let mut loaded = conversation_file::read(&path, monitor)?;
                loaded.inherit(&self.conversation);
                loaded.set_thinking(self.thinks());
                self.conversation = Conversation { continue_last: false, ..loaded };
                return Ok(format!("loaded {}", count(turn_starts(&self.conversation).len())));
            }
            ("undo", "") => turns.len().saturating_sub(1)..turns.len(),
            ("trim", "") => 0..turns.len().div_ceil(2),
            ("clear", "") => 0..turns.len(),
            ("undo" | "trim" | "clear" | "retry", _) => refuse!("/{name} takes nothing after it"),
            _ => refuse!("there is no command /{name}: /help lists them, and //{name} sends it as text"),
        };
        let [first, after] = [forgotten.start, forgotten.end].map(|turn| turns.get(turn).copied().unwrap_or(end));
        self.conversation.messages.drain(first..after);
        Ok(format!("forgot {}; {} left", count(forgotten.len()), turns.len() - forgotten.len()))
    }

    fn thinks(&self) -> bool {
        self.conversation.think == Some(true)
    }

    fn think(&mut self, wish: &str) -> Result<String> {
        match (wish, wish.parse()) {
            ("", _) => self.conversation.set_thinking(!self.thinks()),
            ("on" | "off", _) => self.conversation.set_thinking(wish == "on"),
            (level, _) if EFFORTS.contains(&level) => self.conversation.set_effort(level),
            (_, Ok(tokens)) => {
                self.conversation.set_thinking(true);
                self.think_budget = Some(tokens);
            }
            _ => refuse!("/think takes on, off, a number of tokens, or one of {}", EFFORTS.join(", ")),
        }
        if !self.thinks() {
            self.think_budget = None;
            return Ok("reasoning is off".to_owned());
        }
        let effort = self.conversation.effort.as_ref().map(|level| format!(", with the effort {level}"));
        let budget = self.think_budget.map(|tokens| format!(", for at most {tokens} tokens"));
        Ok(format!("reasoning is on{}{}", effort.unwrap_or_default(), budget.unwrap_or_default()))
    }

    /// The conversation as it was when its last question had just been asked.
    pub fn before_last_answer(&self) -> Result<Conversation> {
        let Some(question) = turn_starts(&self.conversation).pop() else { refuse!("there is no question to retry") };
        let mut conversation = self.conversation.clone();
        conversation.messages.truncate(question + 1);
        Ok(conversation)
    }
}

fn turn_starts(Conversation { messages, .. }: &Conversation) -> Vec<usize> {
    (0..messages.len()).filter(|&index| messages[index].role == Role::User).collect()
}

fn count(turns: usize) -> String {
    format!("{turns} turn{}", if turns == 1 { "" } else { "s" })
}
