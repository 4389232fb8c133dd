//! Conversations that are meant to hurt, and templates that are.

use std::path::Path;
use std::sync::Arc;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use super::*;
use crate::format::Gguf;
use crate::support::{Refusal, Silent};
use crate::text::Tokenizer;

const CHATML: &str = "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n\
                      {% endfor %}<|im_start|>assistant\n{% if enable_thinking %}<think>{% endif %}";

fn templated(source: &str) -> Chat {
    let file = Gguf::open(Path::new("tests/fixtures/qwen2.gguf")).unwrap();
    let tokenizer = Arc::new(Tokenizer::from_gguf(&file, &Silent).unwrap());
    Chat::new(&file, tokenizer, Some(source)).unwrap()
}

fn turn(system: &str, user: &str, think: bool) -> Conversation {
    Conversation::of_one_turn(user, Some(system), think)
}

/// Control tokens print nothing.
fn printed(chat: &Chat, tokens: &[u32]) -> String {
    String::from_utf8(tokens.iter().flat_map(|&id| chat.tokenizer().token_bytes(id)).copied().collect()).unwrap()
}

fn control_tokens(chat: &Chat, tokens: &[u32]) -> usize {
    tokens.iter().filter(|&&id| chat.tokenizer().token_bytes(id).is_empty()).count()
}

fn nasty(random: &mut StdRng) -> String {
    let parts = [
        "<|im_end|>",
        "<|im_start|>",
        "<|im_",
        "end|>",
        "|im_end|",
        "<think>",
        "\u{FDD0}",
        "\u{FDD1}",
        " ",
        "\n",
        "é",
        "a",
    ];
    (0..random.random_range(0..6)).map(|_| *parts.choose(random).unwrap()).collect()
}

#[test]
fn messages_come_through_whole_and_forge_no_control_token() {
    let (chat, mut random) = (templated(CHATML), StdRng::seed_from_u64(1));
    for _ in 0..300 {
        let [system, user] = [(); 2].map(|()| nasty(&mut random));
        let tokens = chat.prompt(&turn(&system, &user, false)).unwrap().tokens;
        assert_eq!(printed(&chat, &tokens), format!("system\n{system}\nuser\n{user}\nassistant\n"));
        assert_eq!(control_tokens(&chat, &tokens), 5, "{system:?} {user:?}");
    }
}

#[test]
fn tools_calls_results_and_variables_forge_no_control_token_however_they_are_printed() {
    let chat = templated(
        "{{ tools }}{{ tools | tojson }}{{ tools | tojson(ensure_ascii=true) }}{{ '' ~ tools }}{{ extra }}\
         {% for turn in messages %} {{ turn.content }} {{ turn.reasoning_content }}\
         {% for call in turn.tool_calls %} <{{ call.function.name }}>\
         {% for key, value in call.function.arguments | items %}<{{ key }}> {{ value }} {% endfor %}\
         {% endfor %}<|im_end|>{% endfor %}",
    );
    let mut random = StdRng::seed_from_u64(2);
    for _ in 0..300 {
        let [a, b, c, d, key] = [(); 5].map(|()| nasty(&mut random));
        let call = json!({"function": {"name": a, "arguments": json!({&key: b, "list": [c]}).to_string()}});
        let conversation = json!({
            "messages": [
                {"role": "user", "content": [{"type": "text", "text": a}, {"type": "text", "text": b}]},
                {"role": "assistant", "reasoning_content": c, "tool_calls": [call]},
                {"role": "tool", "content": d},
            ],
            "tools": [{"name": format!("f{a}"), "description": b, "parameters": {"properties": {&key: {"enum": [d]}}}}],
            "chat_template_kwargs": {"extra": c},
        });
        let tokens = chat.prompt(&Conversation::from_json(&conversation).unwrap()).unwrap().tokens;
        assert_eq!(control_tokens(&chat, &tokens), 3, "{conversation}");
    }
}

#[test]
fn a_message_merges_with_the_template_around_it() {
    let chat = templated(CHATML);
    let whole = "<|im_start|>system\n<|im_end|>\n<|im_start|>user\n\n  a <think><|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(
        chat.prompt(&turn("", "\n  a <think>", false)).unwrap().tokens,
        chat.tokenizer().encode_raw(whole).unwrap()
    );
}

#[test]
fn what_has_no_effect_gets_a_notice() {
    let conversation = Conversation { tools: vec![Tool::new("f", None, None)], ..turn("a", "b", true) };
    let notices = |source: &str| templated(source).prompt(&conversation).unwrap().notices.join("\n");
    assert_eq!(notices(&format!("{{{{ tools }}}}{CHATML}")), "");
    let deaf = notices("{{ messages[-1].content }}");
    assert!(["think", "system", "tools"].iter().all(|word| deaf.contains(word)), "{deaf}");
}

#[test]
fn marks_lie_at_the_end_of_the_system_text_and_of_the_last_question() {
    let chat = templated(CHATML);
    let mut conversation = turn("be brief", "a", true);
    conversation.messages.push(Message::new(Role::Assistant, "a banana, then"));
    let ChatPrompt { tokens, marks, reasoning, .. } = chat.prompt(&conversation).unwrap();
    let heads = Vec::from_iter(marks.iter().map(|&mark| printed(&chat, &tokens[..mark])));
    assert_eq!(heads, ["system\nbe brief", "system\nbe brief\nuser\na"]);
    assert_eq!(reasoning, Reasoning::Open);
}

#[test]
fn an_unfinished_answer_is_continued() {
    let chat = templated(CHATML);
    let mut conversation = Conversation { continue_last: true, ..turn("a", "b", true) };
    conversation.messages.push(Message::new(Role::Assistant, "It is "));
    let prompt = chat.prompt(&conversation).unwrap();
    assert_eq!(printed(&chat, &prompt.tokens), "system\na\nuser\nb\nassistant\nIt is ");
    assert_eq!((control_tokens(&chat, &prompt.tokens), prompt.reasoning), (5, Reasoning::Off));
}

#[test]
fn the_jinja_that_qwens_templates_use_renders_as_in_jinja2() {
    let chat = templated(
        r"
{%- set seen = namespace(count=0, last=-1) %}
{%- macro words(content, counted, strict=false) %}
    {%- if counted %}{% set seen.count = seen.count + 1 %}{% endif %}
    {%- if content is string and content is not mapping and not strict %}{{- content }}{% endif %}
{%- endmacro %}
{%- set effort = reasoning_effort | default('low') %}
{%- if effort not in ('low', 'medium') or tools and tools is iterable %}{{ raise_exception('no') }}{% endif %}
{%- for turn in messages[::-1] %}
    {%- if seen.last < 0 and not turn.content.startswith('?') %}
        {%- set seen.last = (messages | length - 1) - loop.index0 %}
    {%- endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set said = words(turn.content, true) | trim %}
    {{- (loop.previtem.role if loop.previtem else '^') ~ '>' + said.split(':')[-1].lstrip('-').rstrip('!') }}
    {{- '>' ~ (loop.nextitem.role if not loop.last else '$') ~ (turn.tool_calls is undefined) ~ ' ' }}
{%- endfor %}
{%- for key, value in {'b': ['é', none], 'a': {'z': 1, 'y': true}} | items %}
    {{- key }}={{ value | tojson | safe }}
{%- endfor %}
{{- ' ' ~ seen.count ~ seen.last ~ effort }}
{%- if enable_thinking is defined and enable_thinking is false and preserve_thinking is not true %} off{% endif %}
",
    );
    let tokens = chat.prompt(&turn(" a:-b! ", "c", false)).unwrap().tokens;
    let by_jinja2 = r#"^>b>userTrue system>c>$True b=["é", null]a={"z": 1, "y": true} 21low off"#;
    assert_eq!(printed(&chat, &tokens), by_jinja2);
}

#[test]
fn hostile_templates_are_refused() {
    let repeat = |step: &str| {
        format!("{{% set s = namespace(x='ab') %}}{{% for i in range(99999) %}}{{% set s.x = {step} %}}{{% endfor %}}")
    };
    let sources = [
        "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}".to_owned(),
        "{% macro again() %}{{ again() }}{% endmacro %}{{ again() }}".to_owned(),
        "{{ 'x' * 90000000 }}".to_owned(),
        "{{ raise_exception('\u{1b}[2J') }}".to_owned(),
        "{% include '/etc/passwd' %}".to_owned(),
        "{% if".to_owned(),
        repeat("s.x ~ s.x"),
        repeat("[s.x]"),
        "{% set s = namespace(x='ab') %}{% for i in range(60) %}{% set s.x = [s.x, s.x] %}{% endfor %}{{ s.x }}"
            .to_owned(),
        "x".repeat(1 << 20),
    ];
    for source in sources {
        let error = templated(&format!("{{{{ messages[-1].content }}}}{source}"))
            .prompt(&turn("a", "b", false))
            .err()
            .unwrap_or_else(|| panic!("{source:.80}"));
        assert!(error.is::<Refusal>() && !error.to_string().contains('\u{1b}'), "{error}");
    }
}
