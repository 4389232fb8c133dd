//! `/save` and the file of typed lines lose nothing, and make nothing public.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::process::CommandExt;

use serde_json::{Value, json};

use super::chat::{Screen, chat};
use crate::harness::{Sandbox, read_json};

#[test]
fn saving_keeps_the_mode_the_link_the_other_fields_and_another_conversation() {
    let sandbox = Sandbox::new();
    let read = |name: &str| read_json(sandbox.path(name).to_str().unwrap());
    let picture =
        json!({"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}], "mine": 1});
    let request =
        json!({"model": "m", "temperature": 0.5, "messages": [picture, {"role": "assistant", "content": "Hm."}]});
    let other = json!([{"role": "user", "content": "Another matter."}]);
    for (name, document, mode) in
        [("request.json", &request, 0o600), ("other.json", &other, 0o640), ("fixed.json", &other, 0o444)]
    {
        fs::set_permissions(sandbox.write(name, document.to_string()), Permissions::from_mode(mode)).unwrap();
    }
    symlink("request.json", sandbox.path("link.json")).unwrap();
    symlink("folder/new.json", sandbox.path("dangling.json")).unwrap();

    let mut screen = Screen::open(chat(&sandbox, "--ctx 200 -n 4"));
    screen.enter(&format!("/load {}", sandbox.path("link.json").display()), "loaded 1 turn");
    screen.enter("And now?", "cached)");
    for (file, answer) in [
        ("link.json", "saved 2 turns\r\n"),
        ("dangling.json", "saved 2 turns\r\n"),
        ("other.json", "other.json.~1~"),
        ("other.json", "saved 2 turns\r\n"),
        ("fixed.json", "read-only"),
    ] {
        screen.enter(&format!("/save {}", sandbox.path(file).display()), answer);
    }
    screen.enter("/clear", "forgot");
    screen.enter(&format!("/save {}", sandbox.path("other.json").display()), "other.json.~2~");
    screen.quit();

    let saved = read("request.json");
    assert_eq!(
        [&saved["model"], &saved["temperature"], &saved["messages"][0]],
        [&request["model"], &request["temperature"], &picture]
    );
    assert_eq!(saved["messages"][2]["content"], "And now?");
    assert!(sandbox.path("link.json").is_symlink() && sandbox.path("dangling.json").is_symlink());
    assert_eq!([read("other.json.~1~"), read("fixed.json")], [other.clone(), other]);
    assert_eq!(read("other.json.~2~")["messages"], read("folder/new.json")["messages"]);
    assert_eq!(read("other.json")["messages"], Value::Array(Vec::new()));
    let modes = ["request.json", "other.json", "other.json.~1~"]
        .map(|name| sandbox.path(name).metadata().unwrap().mode() & 0o777);
    assert_eq!(modes, [0o600, 0o640, 0o640]);
}

#[test]
fn a_full_disk_leaves_the_typed_lines_and_a_saved_conversation_as_they_were() {
    for (lines, room) in [(1000, 4096), (999, 4096), (1000, 0), (3, 40)] {
        let sandbox = Sandbox::new();
        let before = String::from_iter((0..lines).map(|line| format!("earlier line {line}\n")));
        let history = sandbox.write("cache/chat-history", format!("#V2\n{before}"));
        let saved = sandbox.write("saved.json", "[]");
        let (mut command, limit) = (
            chat(&sandbox, &format!("--ctx 64 --system {}", "x".repeat(5000))),
            libc::rlimit { rlim_cur: room, rlim_max: room },
        );
        // SAFETY: the call is allowed between fork and exec, and reads only `limit`.
        unsafe { command.pre_exec(move || Ok(_ = libc::setrlimit(libc::RLIMIT_FSIZE, &limit))) };
        let mut screen = Screen::open(command);
        screen.enter("/undo", "typed lines will not be kept");
        screen.enter(&format!("/save {}", saved.display()), "cannot write");
        screen.quit();
        assert_eq!(
            [history, saved].map(|file| fs::read_to_string(file).unwrap()),
            [format!("#V2\n{before}"), "[]".into()]
        );
    }
}

#[test]
fn two_chats_share_the_last_thousand_typed_lines() {
    let sandbox = Sandbox::new();
    let before = String::from_iter((0..1000).map(|line| format!("line {line}\n")));
    let history = sandbox.write("cache/chat-history", format!("#V2\n{before}"));
    let mut screens = [(); 2].map(|()| Screen::open(chat(&sandbox, "--ctx 64")));
    for (screen, line) in [(0, "/undo"), (1, "/trim"), (0, "/clear")] {
        screens[screen].enter(line, "forgot");
    }
    let text = fs::read_to_string(&history).unwrap();
    assert!(text.starts_with("#V2\nline 3\n") && text.ends_with("line 999\n/undo\n/trim\n/clear\n"));
    screens.into_iter().for_each(Screen::quit);
}
