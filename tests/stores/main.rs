//! Metadata stores, against the real programs, which each test starts on loopback.
//!
//! Debian packages: etcd-server redis-server python3-aiohttp openssl gcc, and those of `tools/stock-mooncake`.

mod clients;
mod engines;
mod faults;
mod names;
mod node;
mod outages;
mod process;
mod resolver;
mod server;
mod stand_in;
mod strings;
#[cfg(feature = "https")]
mod tls;
mod version_1;

use std::fmt::Debug;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use weir::internal::base::error::{ErrorKind, Result};
use weir::internal::directory::store::{self, RedisLogin, Store};

/// Only a hang takes this long, even on a busy machine.
const TIMEOUT: Duration = Duration::from_secs(60);

const USER: &str = "weir";
/// Every password in these tests holds this word.
const SECRET: &str = "hunter2";
const PASSWORD: &str = "hunter2@a/b:c%d#e?f,g";
const ESCAPED_PASSWORD: &str = "hunter2%40a%2Fb%3Ac%25d%23e%3Ff%2Cg";

fn open(connection: &str) -> Box<dyn Store> {
    store::open(connection, RedisLogin::default()).unwrap()
}

fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let began = Instant::now();
    while !holds() {
        assert!(began.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

fn basic_login() -> String {
    BASE64_STANDARD.encode(format!("{USER}:{PASSWORD}"))
}

#[track_caller]
fn assert_no_password(text: &str) {
    // In short pieces, because a dump of a request breaks it into rows.
    let encoded = basic_login();
    for form in [SECRET, &encoded[4..12], &encoded[12..20]] {
        assert_eq!(text.lines().find(|line| line.contains(form)), None, "a password is shown");
    }
}

/// Checks that `result` is a failure of `kind`, and that its sentence has all of `words` and no password.
#[track_caller]
fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &[&str]) {
    let failure = result.unwrap_err();
    assert_eq!(failure.kind(), kind, "{failure}");
    assert_no_password(&format!("{failure:?}"));
    for word in words {
        assert!(failure.message().contains(word), "no {word:?} in: {failure}");
    }
}
