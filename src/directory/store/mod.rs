//! Blocking clients for the metadata stores that Mooncake uses: HTTP, etcd and Redis.
//!
//! A password never reaches a message. So no part of a malformed connection string is quoted, no
//! type that holds a password derives `Debug`, and a server that was sent one is never quoted.

mod address;
mod client;
mod etcd;
mod http;
mod limits;
mod redis;
mod removal;
pub mod resp;
mod socket;
#[cfg(feature = "https")]
mod tls;
mod web;

pub use client::Store;
pub use redis::RedisLogin;

use crate::base::error::{Result, error};

/// Only parses `connection`: the first call connects.
pub fn open(connection: &str, redis: RedisLogin) -> Result<Box<dyn Store>> {
    let connection = connection.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
    let (scheme, rest) = address::split_scheme(connection);
    Ok(match scheme.as_deref() {
        Some("http") => Box::new(http::Http::parse(rest, false)?),
        Some("https") => Box::new(http::Http::parse(rest, true)?),
        Some("redis") => Box::new(redis::Redis::parse(rest, redis)?),
        Some("etcd") => Box::new(etcd::Etcd::parse(rest, Some(etcd::DEFAULT_PORT))?),
        // A port is required here, so that a misspelt P2PHANDSHAKE is not taken for a host.
        None => Box::new(etcd::Etcd::parse(rest, None).map_err(|why| {
            let first = rest.split(['/', '?', '#']).next().filter(|first| !first.contains([',', ';']));
            if first.is_some_and(|first| address::host_and_port(first, None).is_ok()) {
                return why;
            }
            address::malformed(
                "is neither a URL nor a list of etcd's host:port addresses",
                "write P2PHANDSHAKE, http://host:port/metadata, etcd://host:port or redis://host:port",
            )
        })?),
        Some(_) => {
            return Err(error!(
                Invalid,
                "the metadata connection string has an unknown scheme; use http://, https://, etcd:// or redis://"
            ));
        }
    })
}
