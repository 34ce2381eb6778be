//! Whether engines in other network namespaces of this host can be offered shared memory.

use crate::base::settings::Settings;
use crate::base::sys;
use crate::directory::pairing::create_socket;
use crate::tool::finding::{Finding, Level};

const SUBJECT: &str = "pods";

pub fn check(settings: &Settings) -> Option<Finding> {
    let directory = settings.same_host.then(|| settings.socket_directory())?;
    Some(match create_socket(directory, sys::random(), settings.key.is_some()) {
        Ok(_) => Finding::ok(
            SUBJECT,
            format!("other pods of this host get shared memory if they mount this {}", directory.display()),
        ),
        Err(why) => Finding::from_error(
            // Only someone who has named a directory is known to want it.
            if settings.named_socket_directory.is_some() { Level::Warn } else { Level::Note },
            SUBJECT,
            why.context("other pods of this host will call over TCP").message(),
            "set WEIR_SOCKET_DIR",
        ),
    })
}
