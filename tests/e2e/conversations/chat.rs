//! `draftree chat`, through a pipe and on a pseudo-terminal.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::ptr::{null, null_mut};

use serde_json::{Value, json};

use crate::batch::{count, counting};
use crate::harness::{DFLASH, Finish, Sandbox, TARGET, device, read_json};

pub fn chat(sandbox: &Sandbox, flags: &str) -> Command {
    let mut command = sandbox.command();
    command.args(["chat", "--device", &device(), "-m", TARGET, "-d", DFLASH, "--budget", "7"]).args(flags.split(' '));
    command
}

#[test]
fn each_piped_line_is_a_turn_with_the_answer_of_a_cold_run() {
    let (sandbox, questions) = (Sandbox::new(), [counting(150), "/clear".to_owned(), "é?".to_owned()]);
    let text = format!("\u{feff}{}\r\n", questions.join("\r\n\r\n"));
    let utf16 = Vec::from_iter(text.encode_utf16().flat_map(u16::to_le_bytes));
    for input in [text.as_bytes(), &utf16] {
        let outcome = chat(&sandbox, "--ctx 512 -n 12 --json").finish_with_input(input).expect_code(0);
        let turns = Vec::from_iter(outcome.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()));
        assert!(turns.len() == 3 && count(&turns[2], "cached_tokens") >= 128, "{}", outcome.stderr);
        let said = |role: &str, content: &Value| json!({"role": role, "content": content});
        let pairs = questions
            .iter()
            .zip(&turns)
            .map(|(asked, turn)| [said("user", &json!(asked)), said("assistant", &turn["content"])]);
        let file = sandbox.write("turns.json", Value::from_iter(pairs.flatten().take(5)).to_string());
        let cold = sandbox.run(TARGET, "none").args(["-n", "12", "--messages"]).arg(file).json();
        assert_eq!([&turns[2]["prompt_tokens"], &turns[2]["tokens"]], [&cold["prompt_tokens"], &cold["tokens"]]);
    }
    let outcome = chat(&sandbox, "--ctx 100 -n 4").finish_with_input(format!("a\n{}\n", counting(99)).as_bytes());
    assert!(outcome.expect_refusal(&["too many for the context of 100", "--ctx"]).stdout.ends_with('\n'));
}

/// The far side of a terminal. The harness's deadline ends a wait for words that never come.
pub struct Screen {
    terminal: File,
    child: Child,
}

impl Screen {
    pub fn open(mut command: Command) -> Self {
        let (mut ours, mut theirs, size) = (0, 0, libc::winsize { ws_row: 24, ws_col: 80, ws_xpixel: 0, ws_ypixel: 0 });
        // SAFETY: the call fills in two descriptors, which nothing else owns.
        let (terminal, theirs) = unsafe {
            assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null(), &size), 0);
            (File::from_raw_fd(ours), File::from_raw_fd(theirs))
        };
        let end = || theirs.try_clone().unwrap();
        command.stdin(end()).stdout(end()).stderr(end()).env("TERM", "xterm").env_remove("NO_COLOR");
        // SAFETY: both calls are allowed between fork and exec.
        unsafe { command.pre_exec(|| Ok(_ = (libc::setsid(), libc::ioctl(0, libc::TIOCSCTTY, 0)))) };
        Self { terminal, child: command.spawn().unwrap() }
    }

    #[track_caller]
    fn wait_for(&mut self, words: &str) -> String {
        let (mut seen, mut byte) = (Vec::new(), [0]);
        while !seen.ends_with(words.as_bytes()) {
            assert!(self.terminal.read_exact(&mut byte).is_ok(), "no {words:?} in {}", String::from_utf8_lossy(&seen));
            seen.push(byte[0]);
        }
        String::from_utf8_lossy(&seen).into_owned()
    }

    /// Types once the editor has asked for bracketed paste, which it does for each line.
    #[track_caller]
    pub fn enter(&mut self, keys: &str, answer: &str) -> String {
        self.wait_for("\x1b[?2004h");
        write!(self.terminal, "{keys}\r").unwrap();
        self.wait_for(answer)
    }

    #[track_caller]
    pub fn quit(mut self) {
        self.enter("/quit", "\n");
        assert!(self.child.wait().unwrap().success());
    }
}

#[test]
fn a_typed_chat_takes_pastes_commands_and_a_full_context() {
    let sandbox = Sandbox::new();
    let (saved, notes) = (sandbox.path("saved.json"), sandbox.write("notes.txt", "mine"));
    let mut screen = Screen::open(chat(&sandbox, "--ctx 120 -n 6 --system Brief. --show-steps"));
    screen.enter("\x1b[200~one\rtwo\x1b[201~", "by lookup");
    screen.enter("/usr/bin is a folder", "cached)");
    screen.enter("/undo", "forgot 1 turn; 1 left");
    screen.enter("\x1b[A\x1b[A", "cached)");
    screen.enter(&format!("/save {}", saved.display()), "saved 2 turns");
    screen.enter(&format!("/save {}", notes.display()), "is not a conversation");
    screen.enter(&counting(90), "/trim forgets");
    screen.enter("/clear", "forgot 2 turns");
    screen.enter("/frobnicate", "there is no command");
    screen.enter(&format!("/load {}", saved.display()), "loaded 2 turns");
    screen.enter("/trim", "forgot 1 turn; 1 left");
    screen.enter("/load tests/fixtures/released/0.2.0/conversation.json", "loaded 2 turns");
    screen.quit();

    let messages = &read_json(saved.to_str().unwrap())["messages"];
    assert_eq!([0, 1, 3].map(|index| &messages[index]["content"]), ["Brief.", "one\ntwo", "/usr/bin is a folder"]);
    assert_eq!(std::fs::read_to_string(notes).unwrap(), "mine");
    assert!(std::fs::read_to_string(sandbox.path("cache/chat-history")).unwrap().contains("/frobnicate"));
}

#[test]
fn ctrl_c_ends_only_the_answer_and_reasoning_is_dimmed() {
    let sandbox = Sandbox::new();
    // A reward for repeating keeps the model from ever closing its reasoning.
    let mut command = chat(&sandbox, "--ctx 30000 -n 29000 --frequency-penalty -2 --chat-template");
    command.arg(sandbox.write("thinking.jinja", "{{ messages[-1].content }}<think>"));
    let mut screen = Screen::open(command);
    screen.enter("0, 0, 0, 0, 0, 0, 0", "\x1b[2m");
    screen.terminal.write_all(b"\x03").unwrap();
    screen.wait_for("interrupted");
    screen.enter("/undo", "forgot 1 turn");
    screen.enter("\x04", "\n");
    assert!(screen.child.wait().unwrap().success());
}

#[test]
fn think_and_retry_give_the_answers_of_run() {
    let sandbox = Sandbox::new();
    let flags = "-n 12 --temperature 1 --chat-template tests/clients/templates/xml.jinja";
    let mut screen = Screen::open(chat(&sandbox, &format!("--ctx 200 --seed 7 {flags}")));
    screen.enter("/retry", "no question to retry");
    screen.enter("/think loudly", "/think takes");
    let turns = [
        (None, "Hello", "--seed 7"),
        (None, "/retry", "--seed 8"),
        (Some(("/think", "reasoning is on")), "/retry", "--seed 9 --think"),
        (Some(("/think 4", "at most 4 tokens")), "/retry", "--seed 10 --think-budget 4"),
        (Some(("/think off", "reasoning is off")), "/retry", "--seed 11"),
        (Some(("/think low", "the effort low")), "/retry", "--seed 12 --effort low"),
    ];
    for (index, (setting, line, same_flags)) in turns.into_iter().enumerate() {
        setting.into_iter().for_each(|(command, report)| drop(screen.enter(command, report)));
        screen.enter(line, "cached)");
        let saved = sandbox.path(&format!("{index}.json"));
        screen.enter(&format!("/save {}", saved.display()), "saved 1 turn");
        let expected =
            sandbox.run(TARGET, "none").arg("Hello").args(flags.split(' ')).args(same_flags.split(' ')).json();
        let answer = &read_json(saved.to_str().unwrap())["messages"][1];
        assert_eq!([&answer["content"], &answer["reasoning_content"]], [&expected["content"], &expected["reasoning"]]);
    }
    screen.quit();
}

#[test]
fn a_terminal_gets_whole_words_and_a_pipe_the_text_as_it_is() {
    let (sandbox, flags) = (Sandbox::new(), "--ctx 400 -n 120 -q --no-history --chat-template");
    let template = sandbox.write("plain.jinja", "{{ messages[-1].content }}");
    let question = "alpha, beta, gamma, ".repeat(12) + "alpha,";
    let piped = chat(&sandbox, flags).arg(&template).finish_with_input(question.as_bytes()).expect_code(0).stdout;
    assert!(piped.lines().any(|line| line.len() > 80), "{piped}");

    let mut command = chat(&sandbox, flags);
    command.arg(&template);
    let mut screen = Screen::open(command);
    screen.enter(&question, "\x1b[?2004l");
    let shown = console::strip_ansi_codes(&screen.wait_for("\x1b[?2004h")).into_owned();
    assert!(
        shown.lines().all(|line| line.len() <= 80) && shown.split_whitespace().eq(piped.split_whitespace()),
        "{shown}"
    );
    screen.child.kill().unwrap();
    screen.child.wait().unwrap();
}
