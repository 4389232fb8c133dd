//! Each case gives its result whole, letter by letter, and cut in other ways.

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::{Value, json};

use super::*;
use crate::chat::Reply;

fn tools() -> Vec<Tool> {
    let properties = json!({
        "text": {"type": "string"},
        "either": {"anyOf": [{"type": "integer"}, {"type": "string"}]},
        "nullable": {"type": ["string", "null"]},
        "count": {"type": "integer"},
        "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "number"}, {"type": "null"}]},
        "level": {"enum": [1, 2]},
        "point": {"$ref": "#/$defs/point"},
        "cycle": {"$ref": "#/properties/cycle"},
    });
    vec![Tool::new("f", None, Some(json!({"properties": properties, "$defs": {"point": {"type": "object"}}})))]
}

/// The events, with neighbouring pieces of one kind joined.
fn events<'a>(pieces: impl IntoIterator<Item = &'a str>, reasoning: Reasoning, ended_by_model: bool) -> Vec<Event> {
    let mut parser =
        Parser::new(&ChatPrompt { reasoning, opens_message: true, ..ChatPrompt::default() }, &tools(), false);
    let mut all: Vec<Event> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    all.extend(parser.finish(ended_by_model));
    all.dedup_by(|next, last| match (last, next) {
        (Event::Reasoning(last), Event::Reasoning(next))
        | (Event::Content(last), Event::Content(next))
        | (Event::CallArguments(last), Event::CallArguments(next)) => {
            *last += next;
            true
        }
        _ => false,
    });
    all
}

fn reply(text: &str, reasoning: Reasoning, ended_by_model: bool) -> Reply {
    let whole = events([text], reasoning, ended_by_model);
    assert_eq!(events(text.split_inclusive(|_| true), reasoning, ended_by_model), whole, "{text:?}");
    let mut reply = Reply::default();
    whole.iter().for_each(|event| reply.add(event));
    reply
}

/// `[reasoning, content, [[name, arguments], …]]`
fn parts(text: &str, reasoning: Reasoning) -> Value {
    let Reply { reasoning, content, tool_calls, .. } = reply(text, reasoning, true);
    let call = |call: &crate::chat::ToolCall| json!([call.name, call.arguments.parse::<Value>().unwrap()]);
    json!([reasoning, content, Value::from_iter(tool_calls.iter().map(call))])
}

fn xml(parameters: &[(&str, &str)]) -> String {
    let inner: String =
        parameters.iter().map(|(key, value)| format!("<parameter={key}>\n{value}\n</parameter>\n")).collect();
    format!("<tool_call>\n<function=f>\n{inner}</function>\n</tool_call>")
}

#[test]
fn reasoning_is_split_from_content_and_other_text_is_untouched() {
    let cases = [
        (Reasoning::Open, "hm\n\nso\n</think>\n\n  x\n", "hm\n\nso", "  x\n"),
        (Reasoning::Open, "never ends </thin", "never ends </thin", ""),
        (Reasoning::Possible, "\n<think>\nhm\n</think>\n\nx </think>", "hm", "x </think>"),
        (Reasoning::Possible, " \na <think> b < c\n\n", "", " \na <think> b < c\n\n"),
    ];
    for (start, text, reasoning, content) in cases {
        assert_eq!(parts(text, start), json!([reasoning, content, []]));
    }
    let call = xml(&[]);
    assert_eq!(
        ChatPrompt::default().parser().push(&call),
        [Event::Content(call.clone())],
        "there are no tools to call"
    );
}

#[test]
fn xml_values_keep_their_white_space_and_take_the_type_of_their_schema() {
    let as_text = [
        ("text", "    if x:\n"),
        ("text", "\n\t\"é\" \\ & <b>"),
        ("text", ""),
        ("text", r#"{"a": 1}"#),
        ("text", "a\n</tool_call>\n</function>\n</parameter> b </think>"),
        ("either", "12 "),
        ("nullable", "007"),
        ("count", "twelve"),
        ("count", "1, 2"),
    ];
    let typed = [
        ("count", " -12", json!(-12)),
        ("either", "12", json!(12)),
        ("unknown", "true", json!(true)),
        ("cycle", "1", json!(1)),
        ("flag", "True", json!(true)),
        ("flag", "false", json!(false)),
        ("maybe", "None", json!(null)),
        ("maybe", "0.10", "0.10".parse().unwrap()),
        ("level", "2", json!(2)),
        ("point", "{\"x\": [1,\n 2]}", json!({"x": [1, 2]})),
    ];
    for (key, text, value) in as_text.map(|(key, text)| (key, text, json!(text))).into_iter().chain(typed) {
        let expected = json!(["", "", [["f", {key: value, "last": "x"}]]]);
        assert_eq!(parts(&xml(&[(key, text), ("last", "x")]), Reasoning::Off), expected);
    }
}

#[test]
fn every_format_gives_the_same_calls() {
    let (first, second) =
        (r#"{"name": "f", "arguments": {"text": "}\"</tool_call>"}}"#, r#"{"name": "f", "arguments": {}}"#);
    let texts = [
        format!("{}\n{}", xml(&[("text", "}\"</tool_call>")]), xml(&[])),
        format!("<tool_call>\n{first}\n</tool_call>\n<tool_call>\n{second}\n</tool_call>\n"),
        format!("<|tool_call|>[{first}, {second}]"),
        // The last brace is forgotten, then the arguments and the closing tag.
        format!("<tool_call>{}</tool_call><tool_call>{{\"name\": \"f\"}}", &first[..first.len() - 1]),
        r#"<tool_call>[{"arguments": {"text": "}\"</tool_call>"}, "name": "f"}, {"name": "f", "arguments": "{}"}]</tool_call>"#.into(),
    ];
    let calls = json!([["f", {"text": "}\"</tool_call>"}], ["f", {}]]);
    for text in texts {
        assert_eq!(
            parts(&format!("hm\n</think>\n\nSo:\n\n{text}"), Reasoning::Open),
            json!(["hm", "So:", calls]),
            "{text}"
        );
        assert_eq!(
            parts(&format!("hm\n{text}"), Reasoning::Open),
            json!(["hm", "", calls]),
            "inside reasoning: {text}"
        );
        let ids = reply(&text, Reasoning::Off, true).tool_calls;
        assert_ne!(ids[0].id, ids[1].id);
    }
}

#[test]
fn strings_stream_before_their_call_ends() {
    for opening in ["<function=f>\n<parameter=text>\n", r#"{"name": "f", "arguments": {"text": ""#] {
        let mut parser = Parser::new(&ChatPrompt::default(), &tools(), false);
        assert!(
            matches!(&parser.push(&format!("<tool_call>\n{opening}"))[0], Event::CallStart { name, .. } if name == "f")
        );
        assert_eq!(parser.push("a\nb"), [Event::CallArguments("a\\nb".into())]);
    }
}

#[test]
fn a_call_that_a_limit_cuts_is_never_given_as_whole() {
    let json = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"count\": 12, \"text\": \"ab\"}}\n</tool_call>";
    for (text, last) in [(&*xml(&[("count", "12"), ("text", "ab")]), "</function>"), (json, "\"}")] {
        let whole_from = text.find(last).unwrap() + last.len();
        for end in 0..=text.len() {
            let calls = reply(&text[..end], Reasoning::Off, false).tool_calls;
            let expected = if end < whole_from { vec![] } else { vec![r#"{"count": 12, "text": "ab"}"#] };
            assert_eq!(Vec::from_iter(calls.iter().map(|call| &*call.arguments)), expected, "{}", &text[..end]);
        }
    }
}

#[test]
fn what_is_no_call_goes_back_as_text() {
    let texts = [
        "Write <tool_call> and then the name.",
        "<tool_call>\n{oops}\n</tool_call>",
        "<tool_call>{\"tool\": 1}</tool_call>",
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\" 1}}</tool_call>",
        "<tool_call>\n<function=f>\nplease\n</function>\n</tool_call>",
        "<tool_call>\n<function=f>\n<parameter=text>\nnever closed",
    ];
    for text in texts {
        assert_eq!(parts(text, Reasoning::Off), json!(["", text, []]));
    }
    assert_eq!(parts("use <tool_call>{ here</think>x", Reasoning::Open), json!(["use <tool_call>{ here", "x", []]));
}

#[test]
fn any_split_of_any_text_gives_the_same_events_and_whole_calls_are_json() {
    let words = "<think>|</think>|<tool_call>|</tool_call>|<function=f>|</function>|<parameter=text>|<parameter=count>|\
                 </parameter>|\n|\n| |<|>|{|}|[|]|,|\"|\\|é|1|a|{\"name\": \"f\", \"arguments\": {|\"k\": \"|}}|\
                 `|```|\n```\n|'|</param>|<function=g>\n|None|{\"name\": \"f\", ";
    let call = xml(&[("text", "a\n"), ("count", "1")]);
    let mut words = Vec::from_iter(words.split('|'));
    words.extend([
        &call,
        "<tool_call>\n<function=f>\n<parameter=text>\n",
        "<|tool_call|>[{\"name\": \"f\", \"arguments\": {",
    ]);
    let (mut random, mut calls) = (StdRng::seed_from_u64(3), 0);
    for _ in 0..20_000 {
        let text: String = (0..random.random_range(0..14)).map(|_| *words.choose(&mut random).unwrap()).collect();
        let (start, ended) = (*[Reasoning::Open, Reasoning::Off].choose(&mut random).unwrap(), random.random());
        let cuts = Vec::from_iter(
            text.char_indices().map(|(at, _)| at).filter(|&at| at == 0 || random.random_bool(0.2)).chain([text.len()]),
        );
        let whole = events([&*text], start, ended);
        assert_eq!(events(cuts.windows(2).map(|cut| &text[cut[0]..cut[1]]), start, ended), whole, "{text:?}");

        let count = |wanted: fn(&Event) -> bool| whole.iter().filter(|event| wanted(event)).count();
        let starts = count(|event| matches!(event, Event::CallStart { .. }));
        assert_eq!(starts, count(|event| matches!(event, Event::CallEnd | Event::CallCut)), "{text:?}");
        for call in reply(&text, start, ended).tool_calls {
            assert!(call.arguments.parse::<Value>().is_ok_and(|arguments| arguments.is_object()), "{text:?}");
            calls += 1;
        }
    }
    assert!(calls > 500, "only {calls} whole calls came up");
}
