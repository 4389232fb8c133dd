//! Downloads from a local server that cuts, refuses, corrupts and stalls.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use rand::prelude::*;

use crate::harness::{Finish, Outcome, Sandbox, TARGET};
use crate::hub_server::{COMMIT, Fault, Hub, sha256};

const MODEL: &str = "hf:owner/repo/model.gguf";
const REPOSITORY: &str = "hf/hub/models--owner--repo";
const SOME: usize = 300_001;

/// A server that has the tiny target, and a user who has nothing.
struct Scene {
    hub: Hub,
    sandbox: Sandbox,
    bytes: Vec<u8>,
}

impl Scene {
    fn new(faults: &[Fault], lasting_fault: Option<Fault>) -> Self {
        let scene = Self { hub: Hub::start(), sandbox: Sandbox::new(), bytes: fs::read(TARGET).unwrap() };
        scene.hub.publish("owner/repo/model.gguf", &*scene.bytes);
        scene.hub.state().faults.extend(faults);
        scene.hub.state().lasting_fault = lasting_fault;
        scene
    }

    fn pull(&self) -> Command {
        self.hub.pull(&self.sandbox, MODEL)
    }

    fn blob(&self) -> PathBuf {
        self.sandbox.path(&format!("{REPOSITORY}/blobs/{}", sha256(&self.bytes)))
    }

    fn partial(&self) -> PathBuf {
        self.blob().with_extension("incomplete")
    }

    #[track_caller]
    fn expect_whole(&self, outcome: Outcome) -> Outcome {
        let outcome = outcome.expect_code(0);
        assert!(fs::read(outcome.stdout.trim_end()).unwrap() == self.bytes, "the file differs");
        assert!(!self.partial().exists());
        outcome
    }

    /// Exactly the first `kept` bytes are there to resume from, and nothing passes for the model.
    #[track_caller]
    fn expect_only(&self, kept: usize) {
        assert!(fs::read(self.partial()).unwrap_or_default() == self.bytes[..kept], "the kept bytes differ");
        assert!(!self.blob().exists() && !self.sandbox.path(REPOSITORY).join("snapshots").exists());
        self.pull().env("HF_HUB_OFFLINE", "1").finish().expect_refusal(&["not cached", "HF_HUB_OFFLINE"]);
    }

    /// With the server mended, the download goes on from `kept`.
    #[track_caller]
    fn expect_resumes_from(&self, kept: usize) {
        self.expect_only(kept);
        self.hub.state().lasting_fault = None;
        self.hub.state().requests.clear();
        self.expect_whole(self.pull().finish());
        assert_eq!(self.hub.offsets(""), [kept]);
    }

    /// Starts a download that stalls, and waits until it has.
    fn stalled_pull(&self) -> Child {
        let mut child = self.pull().spawn().unwrap();
        while self.partial().metadata().map_or(0, |about| about.len()) < SOME as u64 {
            assert!(child.try_wait().unwrap().is_none(), "the download ended early");
            thread::sleep(Duration::from_millis(10));
        }
        child
    }
}

fn signal(child: Child, signal: i32) -> std::process::Output {
    // SAFETY: `kill` has no preconditions, and the id is still our child's, which has not been waited for.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
    child.wait_with_output().unwrap()
}

#[test]
fn a_download_has_the_standard_layout_and_is_not_asked_for_again() {
    for no_redirects in [false, true] {
        let scene = Scene::new(&[], None);
        scene.hub.state().no_redirects = no_redirects;
        let outcome = scene.expect_whole(scene.pull().finish());
        let repository = scene.sandbox.path(REPOSITORY);
        let pointer = repository.join(format!("snapshots/{COMMIT}/model.gguf"));
        assert_eq!(Path::new(outcome.stdout.trim_end()), pointer);
        assert_eq!(pointer.read_link().unwrap(), Path::new("../../blobs").join(sha256(&scene.bytes)));
        assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);

        scene.hub.state().requests.clear();
        scene.expect_whole(scene.pull().finish());
        scene.expect_whole(scene.hub.pull(&scene.sandbox, &format!("hf:owner/repo@{COMMIT}/model.gguf")).finish());
        assert!(scene.hub.state().requests.is_empty());
    }
}

#[test]
fn the_cache_is_where_the_environment_says() {
    let scene = Scene::new(&[], None);
    let lands_in = |command: &mut Command, folder| {
        let path = PathBuf::from(scene.expect_whole(command.finish()).stdout);
        assert!(path.starts_with(scene.sandbox.path(folder).join("models--owner--repo")), "{path:?}");
    };
    lands_in(scene.pull().env("HF_HUB_CACHE", scene.sandbox.path("elsewhere")), "elsewhere");
    lands_in(scene.pull().env("HF_HOME", ""), "xdg-cache/huggingface/hub");
    lands_in(scene.pull().env("HOME", scene.sandbox.path("home")).env("HF_HOME", "~/models"), "home/models/hub");
    let file = scene.sandbox.write("file", "");
    scene.pull().env("HF_HOME", &file).finish().expect_code(1).expect_says(&[file.to_str().unwrap()]);
}

#[test]
fn a_cut_download_keeps_its_bytes_and_resumes() {
    for cut in [Fault::Cut, Fault::EndEarly] {
        let scene = Scene::new(&[cut(SOME)], Some(cut(0)));
        scene.pull().finish().expect_code(1).expect_says(&[MODEL, "connection was cut", "300.00 kB", "resume"]);
        scene.expect_resumes_from(SOME);
    }
}

#[test]
fn a_connection_that_keeps_breaking_still_gets_there() {
    let mut random = StdRng::seed_from_u64(5);
    let cuts: Vec<usize> = (0..20).map(|_| random.random_range(1..SOME)).collect();
    let scene = Scene::new(&cuts.iter().copied().map(Fault::Cut).collect::<Vec<_>>(), None);
    scene.expect_whole(scene.pull().finish());
    let expected: Vec<usize> = (0..=cuts.len()).map(|count| cuts[..count].iter().sum()).collect();
    assert_eq!(scene.hub.offsets(""), expected);
}

#[test]
fn a_server_may_ignore_the_range_or_be_busy_for_a_while() {
    let scene = Scene::new(&[Fault::Status(429), Fault::Cut(SOME), Fault::Status(503)], Some(Fault::IgnoreRange));
    scene.expect_whole(scene.pull().finish()).expect_says(&["HTTP 429", "HTTP 503"]);
    assert_eq!(scene.hub.offsets(""), [0, 0, SOME, SOME]);
}

#[test]
fn a_wrong_answer_to_a_resumed_download_costs_no_good_bytes() {
    for (fault, code, phrase) in [
        (Fault::LoginPage, 1, "offered 26"),
        (Fault::WrongRange, 1, "wrong range"),
        (Fault::Status(500), 1, "HTTP 500"),
        (Fault::Status(403), 2, "HTTP 403"),
    ] {
        let scene = Scene::new(&[Fault::Cut(SOME)], Some(fault));
        scene.pull().finish().expect_code(code).expect_says(&[phrase]);
        scene.expect_resumes_from(SOME);
    }
}

#[test]
fn a_stall_ends_with_a_message() {
    let scene = Scene::new(&[], Some(Fault::Stall(0)));
    scene.sandbox.write(scene.partial().to_str().unwrap(), &scene.bytes[..SOME]);
    scene.pull().env("HF_HUB_DOWNLOAD_TIMEOUT", "0.5").finish().expect_code(1).expect_says(&["stopped sending"]);
    scene.expect_resumes_from(SOME);
}

#[test]
fn an_interrupted_or_killed_download_resumes() {
    for number in [libc::SIGINT, libc::SIGKILL] {
        let scene = Scene::new(&[Fault::Stall(SOME)], None);
        let output = signal(scene.stalled_pull(), number);
        assert_eq!(output.status.code(), (number == libc::SIGINT).then_some(130));
        scene.expect_resumes_from(SOME);
    }
}

#[test]
fn a_corrupt_download_is_discarded() {
    let scene = Scene::new(&[], Some(Fault::Corrupt));
    scene.pull().finish().expect_code(1).expect_says(&[MODEL, "corrupt", "checksum"]);
    scene.expect_resumes_from(0);
}

#[test]
fn bad_leftovers_are_replaced_and_complete_ones_are_used() {
    let scene = Scene::new(&[], None);
    let (good, too_long) = (scene.bytes.clone(), [&scene.bytes[..], b"!"].concat());
    for (leftover, offsets) in [(vec![7; SOME], &[SOME, 0][..]), (too_long, &[0]), (good, &[])] {
        scene.sandbox.write(scene.partial().to_str().unwrap(), leftover);
        scene.expect_whole(scene.pull().finish());
        assert_eq!(scene.hub.offsets(""), offsets);
        scene.hub.state().requests.clear();
        fs::remove_file(scene.blob()).unwrap();
    }
}

#[test]
fn pull_mends_a_file_that_was_damaged_in_the_cache() {
    let scene = Scene::new(&[], None);
    scene.expect_whole(scene.pull().finish());
    let mut damaged = scene.bytes.clone();
    damaged[SOME] ^= 1;
    fs::write(scene.blob(), damaged).unwrap();
    scene.expect_whole(scene.pull().finish()).expect_says(&["does not match its checksum"]);
}

#[test]
fn a_blob_that_links_into_a_store_is_held_to_its_own_name() {
    let scene = Scene::new(&[], None);
    scene.expect_whole(scene.pull().finish());
    let stored = scene.sandbox.write(&format!("hf/hub/blobs/ab/{}", sha256(b"another kind of hash")), &scene.bytes);
    fs::remove_file(scene.blob()).unwrap();
    std::os::unix::fs::symlink(&stored, scene.blob()).unwrap();
    assert_eq!(scene.expect_whole(scene.pull().finish()).stderr, "");

    fs::write(&stored, "damaged").unwrap();
    scene.expect_whole(scene.pull().finish()).expect_says(&["does not match its checksum"]);
    assert_eq!(fs::read_to_string(stored).unwrap(), "damaged", "the store is not ours to write");
}

#[test]
fn an_expired_token_does_not_keep_a_public_file_away() {
    let scene = Scene::new(&[], None);
    scene.sandbox.write("hf/token", Vec::from_iter("\u{feff}expired".encode_utf16().flat_map(u16::to_le_bytes)));
    scene.hub.state().rejects_tokens = true;
    let tokens_sent =
        || std::mem::take(&mut scene.hub.state().requests).iter().filter(|it| it.authorization.is_some()).count();
    scene.hub.state().refusals.insert("owner/private", 401);
    let private = || scene.hub.pull(&scene.sandbox, "hf:owner/private/model.gguf");
    private().finish().expect_refusal(&["was not accepted, or there is no such repository"]);
    assert_eq!(tokens_sent(), 1);
    let disabled = private().env("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1").env("HF_TOKEN", "other").finish();
    disabled.expect_refusal(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]);
    assert_eq!(tokens_sent(), 0);
    scene.expect_whole(scene.pull().finish()).expect_says(&["trying without it"]);
    assert_eq!(tokens_sent(), 1);
}

#[test]
fn a_busy_server_is_given_the_time_that_it_asks_for() {
    let scene = Scene::new(&[Fault::Busy(&[("retry-after", "2")]), Fault::Status(429), Fault::Status(503)], None);
    let began = Instant::now();
    scene.expect_whole(scene.pull().finish()).expect_says(&["asks for a wait of 2 s"]);
    assert!(began.elapsed() >= Duration::from_secs(5));
    // A wait of an hour is not worth sitting out, however it is spelled.
    let spellings: [&[_]; 3] = [
        &[("retry-after", "3600")],
        &[("retry-after", "Sun, 06 Nov 1994 09:49:37 GMT"), ("date", "Sun, 06 Nov 1994 08:49:37 GMT")],
        &[("ratelimit", "\"resolvers\";r=0;t=3600")],
    ];
    for headers in spellings {
        let scene = Scene::new(&[Fault::Busy(headers)], None);
        scene.pull().finish().expect_code(1).expect_says(&["HTTP 429", "a wait of 3600 s"]);
    }
}

#[test]
fn refusals_say_what_to_do() {
    let scene = Scene::new(&[], None);
    for (status, advice) in [(401, "set HF_TOKEN"), (403, "accept its terms"), (404, "no such repository")] {
        scene.hub.state().refusals.insert("owner/repo", status);
        scene.pull().finish().expect_refusal(&[MODEL, &format!("HTTP {status}"), advice]);
    }
    assert!(!scene.sandbox.path("hf").exists());
    scene.pull().env("HF_ENDPOINT", "mirror").finish().expect_refusal(&["HF_ENDPOINT"]);
    scene.pull().env("HF_HUB_DOWNLOAD_TIMEOUT", "soon").finish().expect_refusal(&["HF_HUB_DOWNLOAD_TIMEOUT"]);
}

#[test]
fn offline_means_no_request() {
    let scene = Scene::new(&[], None);
    for yes in ["1", "TRUE", "yes"] {
        scene.pull().env("HF_HUB_OFFLINE", yes).finish().expect_refusal(&[MODEL, "HF_HUB_OFFLINE"]);
    }
    assert!(scene.hub.state().requests.is_empty());
    scene.expect_whole(scene.pull().env("HF_HUB_OFFLINE", "0").finish());
}

#[test]
fn the_token_goes_to_the_endpoint_alone() {
    for (variable, expected) in [("from-variable", "Bearer from-variable"), ("", "Bearer from-file")] {
        let scene = Scene::new(&[], None);
        scene.sandbox.write("hf/token", "from-file\r\n");
        let outcome = scene.expect_whole(scene.pull().env("HF_TOKEN", variable).finish());
        assert!(!outcome.stderr.contains("from-"));
        let requests = scene.hub.state().requests.clone();
        assert!(requests.iter().any(|request| request.at_storage));
        for request in requests {
            assert_eq!(request.authorization.as_deref(), (!request.at_storage).then_some(expected));
        }
    }
}

#[test]
fn names_from_the_server_or_the_user_stay_inside_the_cache() {
    let scene = Scene::new(&[], None);
    for (header, phrase) in [("x-repo-commit", "no valid commit"), ("x-linked-etag", "no checksum")] {
        for name in ["../../../../outside", "", &format!("../{}", &COMMIT[3..])] {
            scene.hub.state().false_headers = [(header, name.to_owned())].into();
            scene.pull().finish().expect_code(1).expect_says(&[phrase]);
        }
    }
    for address in ["hf:owner/repo/../x.gguf", "hf:../repo/x.gguf", "hf:owner/repo@../x.gguf", "hf:owner/x.gguf", "hf:"]
    {
        scene.hub.pull(&scene.sandbox, address).finish().expect_refusal(&["hf:owner/repo/file.gguf"]);
    }
    assert!(!scene.sandbox.path("hf").exists() && !scene.sandbox.path("outside").exists());
}

#[test]
fn a_file_too_large_for_the_disk_is_not_begun() {
    let scene = Scene::new(&[], None);
    scene.hub.state().false_headers.insert("x-linked-size", u64::MAX.to_string());
    scene.pull().finish().expect_code(1).expect_says(&["disk is too full", "are free"]);
    assert!(scene.hub.offsets("").is_empty());
    scene.expect_only(0);
}

#[test]
fn a_disk_that_fills_up_is_named_and_not_tried_again() {
    let scene = Scene::new(&[], None);
    fs::create_dir_all(scene.partial().parent().unwrap()).unwrap();
    std::os::unix::fs::symlink("/dev/full", scene.partial()).unwrap();
    scene.pull().finish().expect_code(1).expect_says(&["cannot write", ".incomplete", "No space left"]);
    assert!(scene.hub.offsets("") == [0] && !scene.blob().exists());
}

#[test]
fn all_parts_of_a_split_model_are_fetched() {
    let (hub, sandbox) = (Hub::start(), Sandbox::new());
    let publish = |part| hub.publish(&format!("owner/repo/big%20one/m-0000{part}-of-00003.gguf"), [part; 10]);
    let pull = || hub.pull(&sandbox, "hf:owner/repo/big one/m-00002-of-00003.gguf").finish();
    (1..3).for_each(publish);
    pull().expect_refusal(&["m-00003-of-00003.gguf", "HTTP 404"]);
    assert!(hub.offsets("").is_empty());
    publish(3);
    let first = pull().expect_code(0).expect_says(&["cannot be loaded"]).stdout;
    for part in 1..=3 {
        assert_eq!(fs::read(first.trim_end().replace("m-00001", &format!("m-0000{part}"))).unwrap(), [part; 10]);
    }
}

#[test]
fn the_next_source_is_for_refusals_not_for_a_bad_connection() {
    let scene = Scene::new(&[Fault::Cut(SOME)], Some(Fault::Cut(0)));
    let sources = format!("['missing.gguf', 'hf:owner/closed/model.gguf', '{MODEL}', 'hf:owner/other/model.gguf']");
    scene.sandbox.write("config/draftree/models.toml", format!("[[model]]\nname = 'mine'\nsources = {sources}"));
    scene.hub.state().refusals.insert("owner/closed", 403);
    let pull = || scene.hub.pull(&scene.sandbox, "mine").finish();
    pull().expect_code(1).expect_says(&["missing.gguf", "HTTP 403", "instead", "connection was cut"]);
    assert!(scene.hub.state().requests.iter().all(|request| !request.path.contains("other")));
    scene.hub.state().lasting_fault = None;
    scene.expect_whole(pull());
    scene.hub.state().requests.clear();
    assert_eq!(scene.expect_whole(pull()).stderr, "");
    assert!(scene.hub.state().requests.is_empty());
}

#[test]
fn four_cold_starts_wait_for_each_other_and_download_each_byte_once() {
    let scene = Scene::new(&[Fault::Stall(SOME)], None);
    let first = scene.stalled_pull();
    let mut others = [(); 4].map(|()| scene.pull().spawn().unwrap());
    for other in &mut others {
        let mut notice = String::new();
        BufReader::new(other.stderr.as_mut().unwrap()).read_line(&mut notice).unwrap();
        assert!(notice.contains("waiting for another process"), "{notice}");
    }
    signal(first, libc::SIGKILL);
    for other in others {
        scene.expect_whole(Outcome::new(other.wait_with_output().unwrap(), " pull"));
    }
    assert_eq!(scene.hub.offsets(""), [0, SOME]);
}
