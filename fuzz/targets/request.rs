#![no_main]

use std::sync::LazyLock;

use draftree::fuzzing::Server;

static SERVER: LazyLock<Server> = LazyLock::new(|| Server::new().unwrap());

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    SERVER.request(bytes);
});
