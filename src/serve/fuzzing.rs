//! What the server's targets in `fuzz/` run. No normal build has it.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};

use super::answer::{Answer, Block, Ending, Listener, Prompted, Update};
use super::call_grammar::{CallGrammar, Otherwise};
use super::protocol::{Events, Identity, Protocol, Writer};
use super::query::Input;
use crate::chat::{CallFormat, ChatPrompt, Event, Parser, Reasoning, Tool};
use crate::format::Gguf;
use crate::support::Silent;
use crate::text::Tokenizer;

pub struct Server {
    tokenizer: Arc<Tokenizer>,
    tools: [Tool; 1],
}

impl Server {
    pub fn new() -> Result<Self> {
        let file = Gguf::open(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/target-q4_k_m.gguf"))?;
        let properties = json!({ "s": { "type": "string" }, "n": { "type": "integer" }, "o": { "type": "object" } });
        let tools = [Tool::new("f", None, Some(json!({ "properties": properties })))];
        Ok(Self { tokenizer: Arc::new(Tokenizer::from_gguf(&file, &Silent)?), tools })
    }

    /// Reads a body in each protocol, writes its tools' grammars, and answers it. Returns how many protocols took it.
    pub fn request(&self, body: &[u8]) -> usize {
        let takes = |protocol: &Protocol| match protocol.read(body, Identity::new("model", &self.tokenizer)) {
            Ok((query, writer)) => {
                let tools =
                    if let Input::Conversation(conversation) = query.input { conversation.tools } else { Vec::new() };
                let callable = Vec::from_iter(&tools);
                for format in [CallFormat::Xml, CallFormat::Json] {
                    let (single_call, otherwise) =
                        (query.tool_use.single_call, query.schema.as_ref().map_or(Otherwise::Text, Otherwise::Json));
                    let _ =
                        CallGrammar { format, tools: &callable, single_call, otherwise, follow_schemas: true }.lark();
                }
                write(writer, vec![Event::Content("a".to_owned())]);
                true
            }
            Err(error) => {
                assert_eq!(error.status, 400, "{}", error.message);
                false
            }
        };
        Protocol::ALL.into_iter().filter(takes).count()
    }

    /// Parses a model's text whole and in pieces, which must agree, and writes it. The first byte says how it is cut,
    /// how it ended, and in which protocol it is written, if any. Returns the number of whole calls.
    pub fn reply(&self, bytes: &[u8]) -> usize {
        let Some((&options, text)) = bytes.split_first() else { return 0 };
        let characters = Vec::from_iter(String::from_utf8_lossy(text).chars());
        let reasoning = if options & 1 == 0 { Reasoning::Possible } else { Reasoning::Open };
        let parse = |piece_length: usize| {
            let mut parser = Parser::new(&ChatPrompt { reasoning, ..ChatPrompt::default() }, &self.tools);
            let pieces = characters.chunks(piece_length).map(String::from_iter);
            let mut events = Vec::from_iter(pieces.flat_map(|piece| parser.push(&piece)));
            events.extend(parser.finish(options & 2 == 0));
            events
        };
        let piece_length = 1 + usize::from(options >> 5);
        let [uncut, cut] = [usize::MAX, piece_length].map(|length| gather(parse(length), &mut |_, _| {}));
        assert_eq!(uncut.choice().blocks, cut.choice().blocks, "the result depends on how the text is cut");
        // Writing takes many times longer than parsing, so only some inputs are written.
        let protocols = [Protocol::Chat, Protocol::Responses, Protocol::Messages];
        if let Some(protocol) = protocols.get(usize::from(options >> 2 & 7)) {
            let body = br#"{"messages": [], "input": ""}"#;
            let (_, writer) = protocol.read(body, Identity::new("model", &self.tokenizer)).expect("the body is valid");
            write(writer, parse(piece_length));
        }
        let is_whole_call = |block: &&Block| {
            let Block::Call { call, whole } = block else { return false };
            let is_object = serde_json::from_str::<Value>(&call.arguments).is_ok_and(|arguments| arguments.is_object());
            assert_eq!(is_object, *whole, "only a whole call has an object as its arguments: {:?}", call.arguments);
            *whole
        };
        uncut.choice().blocks.iter().filter(is_whole_call).count()
    }
}

fn gather(parsed: Vec<Event>, listener: &mut Listener<'_>) -> Answer {
    let mut answer = Answer::new(1);
    let updates = [Update::Begin(Prompted::default())].into_iter().chain(parsed.into_iter().map(Update::Parsed));
    for update in updates.chain([Update::End(Ending::default()), Update::Done]) {
        answer.apply(update, listener);
    }
    answer
}

/// Writes an answer as a stream and whole.
fn write(mut writer: Box<dyn Writer>, parsed: Vec<Event>) {
    let mut events = Events::default();
    let answer = gather(parsed, &mut |change, answer| writer.change(change, answer, &mut events));
    writer.whole(&answer);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn inputs_reach_the_readers_and_the_parser() {
        let server = Server::new().unwrap();
        assert_eq!(server.request(br#"{"messages": [], "input": "a", "prompt": null}"#), 3);
        assert_eq!(server.request(b"{"), 0);
        let call = b"<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>";
        for protocol in 0..8 {
            assert_eq!(server.reply(&[&[protocol << 2], &call[..]].concat()), 1);
        }
    }
}
