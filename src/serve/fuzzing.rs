//! What the server's targets in `fuzz/` run. No normal build has it.

use std::path::Path;
use std::sync::Arc;
use std::{env, fs};

use anyhow::Result;
use serde_json::{Value, json};

use super::answer::{Answer, Block, Ending, Listener, Prompted, Update};
use super::call_grammar;
use super::error::ApiError;
use super::prepare::check_tools;
use super::protocol::{Events, Identity, Protocol, Writer};
use super::query::Input;
use crate::chat::{Chat, ChatPrompt, Event, Parser, Reasoning, Reply, Schema, Tool};
use crate::constraint::GrammarCompiler;
use crate::format::Gguf;
use crate::support::Silent;
use crate::text::Tokenizer;

pub struct Server {
    tokenizer: Arc<Tokenizer>,
    chats: Vec<Chat>,
    grammars: GrammarCompiler,
    tools: [Tool; 1],
}

impl Server {
    /// It has the templates of the tests, and those in the folder that `DRAFTREE_TEST_TEMPLATES` names.
    pub fn new() -> Result<Self> {
        let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
        let file = Gguf::open(&tests.join("fixtures/target-q4_k_m.gguf"))?;
        let (tokenizer, mut paths) = (Arc::new(Tokenizer::from_gguf(&file, &Silent)?), Vec::new());
        for folder in
            env::var_os("DRAFTREE_TEST_TEMPLATES").map(Into::into).into_iter().chain([tests.join("clients/templates")])
        {
            paths.extend(fs::read_dir(folder)?.flatten().map(|entry| entry.path()));
        }
        paths.retain(|path| path.extension().is_some_and(|extension| extension == "jinja"));
        paths.sort();
        let chat = |path| Chat::new(&file, Arc::clone(&tokenizer), Some(&fs::read_to_string(path)?));
        let chats = paths.iter().map(chat).collect::<Result<_>>()?;
        let tokens = (0..).take_while(|&token| !tokenizer.spelling(token).is_empty()).count();
        let grammars = GrammarCompiler::new(Arc::clone(&tokenizer), tokens);
        let properties = json!({ "s": { "type": "string" }, "n": { "type": "integer" }, "o": { "type": "object" } });
        let tools = [Tool::new("f", None, Some(json!({ "properties": properties })))];
        Ok(Self { tokenizer, chats, grammars, tools })
    }

    /// Reads a body in each protocol, renders its prompt, compiles its grammar, and answers it at random under that.
    /// The body's length chooses the template. Returns how many protocols got that far.
    pub fn request(&self, body: &[u8]) -> usize {
        let takes = |protocol: &Protocol| match self.answer(*protocol, body) {
            Ok(()) => true,
            Err(error) => {
                assert_eq!(error.status, 400, "{}", error.message);
                false
            }
        };
        Protocol::ALL.into_iter().filter(takes).count()
    }

    fn answer(&self, protocol: Protocol, body: &[u8]) -> Result<(), ApiError> {
        let (query, writer) = protocol.read(body, Identity::new("model", &self.tokenizer))?;
        let prompt = match &query.input {
            Input::Conversation(conversation) => {
                check_tools(&conversation.tools)?;
                self.chats[body.len() % self.chats.len()].prompt(conversation)?
            }
            Input::Raw(_) => ChatPrompt::default(),
        };
        let constraint =
            call_grammar::constraint(&self.grammars, Some(&prompt), &query.tool_use, query.schema.as_ref())?;
        let Some(constraint) = constraint else {
            write(writer, vec![Event::Content("a".to_owned())]);
            return Ok(());
        };
        // A grammar that was accepted must never fail later.
        let (text, has_ended) =
            constraint.going_on_from(&prompt.begun).random_answer(&prompt.tokens, body.len() as u64).unwrap();
        let tools = Vec::from_iter(query.tool_use.callable(&prompt.tools).into_iter().cloned());
        let mut parser = Parser::new(&prompt, &tools, true);
        let (events, mut reply) = ([parser.push(&text), parser.finish(has_ended)].concat(), Reply::default());
        events.iter().for_each(|event| reply.add(event));
        for call in reply.tool_calls.iter().filter(|call| query.tool_use.strict.contains(&call.name)) {
            let tool = tools.iter().find(|tool| tool.name() == call.name).expect("only a tool can be called");
            tool.parameters().into_iter().for_each(|schema| expect_valid(schema, &call.arguments, &text));
        }
        if let (Some(schema), true) = (&query.schema, has_ended && tools.is_empty() && prompt.begun.is_empty()) {
            expect_valid(schema, &reply.content, &text);
        }
        write(writer, events);
        Ok(())
    }

    /// Parses a model's text whole and in pieces, which must agree, and writes it. The first byte says how it is cut,
    /// how it ended, and in which protocol it is written, if any. Returns the number of whole calls.
    pub fn reply(&self, bytes: &[u8]) -> usize {
        let Some((&options, text)) = bytes.split_first() else { return 0 };
        let characters = Vec::from_iter(String::from_utf8_lossy(text).chars());
        let reasoning = if options & 1 == 0 { Reasoning::Possible } else { Reasoning::Open };
        let parse = |piece_length: usize| {
            let mut parser = Parser::new(
                &ChatPrompt { reasoning, opens_message: true, ..ChatPrompt::default() },
                &self.tools,
                false,
            );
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

fn expect_valid(root: &Value, json: &str, answer: &str) {
    let (schema, value) =
        (Schema::new(root), serde_json::from_str(json).unwrap_or_else(|_| panic!("no JSON: {answer:?}")));
    assert!(schema.accepts(&[root], &value) || schema.spend(0).is_err(), "{value} breaks {root}, in {answer:?}");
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
        assert_eq!(server.request(br#"{"messages": [{"role": "user", "content": "a"}], "prompt": null}"#), 2);
        let tool = r#"{"name": "f", "strict": true, "input_schema": {"properties": {"a": {"type": "array"}}}}"#;
        let body = format!(
            r#"{{"messages": [{{"role": "user", "content": "a"}}], "tools": [{tool}], "tool_choice": {{"type": "any"}}}}"#
        );
        for template in 0..server.chats.len() {
            assert_eq!(server.request(format!("{body}{}", " ".repeat(template)).as_bytes()), 1);
        }
        assert_eq!(server.request(b"{"), 0);
        let call = b"<tool_call>\n<function=f>\n<parameter=n>\n1\n</parameter>\n</function>";
        for protocol in 0..8 {
            assert_eq!(server.reply(&[&[protocol << 2], &call[..]].concat()), 1);
        }
    }
}
