//! What a typed line asks for.

use anyhow::Result;

use crate::chat::{Conversation, Role};
use crate::cli::conversation_file;
use crate::support::{dirs, refuse};

const HELP: &str = "\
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
            _ if is_word(name) => Self::Named(name, argument.trim()),
            _ if name.strip_prefix('/').is_some_and(is_word) => Self::Say(rest),
            _ => Self::Say(line),
        }
    }

    /// Changes, saves or loads the conversation, and says what it did.
    pub fn apply(self, conversation: &mut Conversation) -> Result<String> {
        let Self::Named(name, argument) = self else { unreachable!("the session does the others itself") };
        let (turns, end) = (turn_starts(conversation), conversation.messages.len());
        let path = dirs::expand_home(argument.trim_matches(['"', '\'']).into());
        let forgotten = match (name, argument) {
            ("help" | "?", _) => return Ok(HELP.to_owned()),
            ("save" | "load", "") => refuse!("/{name} needs the name of a file"),
            ("save", _) => {
                return conversation_file::write(&path, conversation).map(|()| format!("saved {}", count(turns.len())));
            }
            ("load", _) => {
                *conversation = Conversation { think: conversation.think, ..conversation_file::read(&path)? };
                return Ok(format!("loaded {}", count(turn_starts(conversation).len())));
            }
            ("undo", "") => turns.len().saturating_sub(1)..turns.len(),
            ("trim", "") => 0..turns.len().div_ceil(2),
            ("clear", "") => 0..turns.len(),
            ("undo" | "trim" | "clear", _) => refuse!("/{name} takes nothing after it"),
            _ => refuse!("there is no command /{name}: /help lists them, and //{name} sends it as text"),
        };
        let [first, after] = [forgotten.start, forgotten.end].map(|turn| turns.get(turn).copied().unwrap_or(end));
        conversation.messages.drain(first..after);
        Ok(format!("forgot {}; {} left", count(forgotten.len()), turns.len() - forgotten.len()))
    }
}

fn turn_starts(Conversation { messages, .. }: &Conversation) -> Vec<usize> {
    (0..messages.len()).filter(|&index| messages[index].role == Role::User).collect()
}

fn count(turns: usize) -> String {
    format!("{turns} turn{}", if turns == 1 { "" } else { "s" })
}
