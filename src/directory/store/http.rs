//! Mooncake's HTTP store: `GET`, `PUT` and `DELETE` on `<url>?key=<key>`.

use percent_encoding::{AsciiSet, CONTROLS, NON_ALPHANUMERIC, utf8_percent_encode as escape};
use ureq::http::Method;

use super::address::{host_and_port, malformed, split_login};
use super::web::Server;
use super::{Store, removal};
use crate::base::error::{Result, error};

/// What is escaped in a path or a query. The other signs already have a meaning there.
const IN_URL: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'#')
    .add(b'<')
    .add(b'>')
    .add(b'@')
    .add(b'[')
    .add(b'\\')
    .add(b']')
    .add(b'^')
    .add(b'`')
    .add(b'{')
    .add(b'|')
    .add(b'}');
const IN_KEY: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

pub struct Http {
    server: Server,
    path: String,
    /// Empty, or ends in `&`. Never shown, as it may hold a token.
    query: String,
}

/// Whether the last `@` could as well belong to the path or the query as end a password.
/// A wrong guess would show the password, or send it to another host.
fn is_ambiguous(text: &str) -> bool {
    let (authority, tail) = text.split_at(text.find(['/', '?']).unwrap_or(text.len()));
    let Some((before_sign, _)) = tail.rsplit_once('@') else { return false };
    let (login, host) = split_login(authority);
    let has_query = before_sign.split_once('?').is_some_and(|(_, query)| query.contains('='));
    host_and_port(host, (login.is_none() || has_query).then_some(80)).is_ok()
}

impl Http {
    /// `text` is what follows the scheme.
    pub fn parse(text: &str, secure: bool) -> Result<Self> {
        if is_ambiguous(text) {
            return Err(malformed(
                "has an @ that may end a password or be part of the path",
                "write / and ? in a password as %2F and %3F, and @ in a path or query as %40",
            ));
        }
        let (login, rest) = split_login(text);
        let rest = rest.split('#').next().unwrap_or_default();
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (host, path) = rest.split_once('/').unwrap_or((rest, ""));
        if path.contains("://") {
            return Err(malformed(
                "holds several URLs",
                "give one, or write etcd://host:port,host:port for etcd",
            ));
        }
        let name = host_and_port(host, Some(if secure { 443 } else { 80 }))?;
        let pairs = query.split('&').filter(|pair| !pair.is_empty());
        Ok(Self {
            server: Server::new(name, secure, login)?,
            path: format!("/{}", escape(path.trim().trim_end_matches('/'), IN_URL)),
            query: pairs.map(|pair| format!("{}&", escape(pair, IN_URL))).collect(),
        })
    }

    /// `None` for the status `declined`.
    fn call(
        &self,
        method: Method,
        key: &str,
        value: Option<&[u8]>,
        declined: Option<u16>,
    ) -> Result<Option<Vec<u8>>> {
        let target = format!("{}?{}key={}", self.path, self.query, escape(key, IN_KEY));
        let why = match self.server.call(method.clone(), &target, value) {
            Ok(reply) if reply.status == 200 => return Ok(Some(reply.body)),
            Ok(reply) if Some(reply.status) == declined => return Ok(None),
            Ok(reply) => {
                format!("it answered with status {}; {}", reply.status, cure(reply.status, &method, key))
            }
            Err(why) => why,
        };
        Err(error!(
            Store,
            "the metadata store {}{} failed to {method} {key:?}: {why}", self.server.origin, self.path
        ))
    }
}

fn cure(status: u16, method: &Method, key: &str) -> &'static str {
    match status {
        300..400 => "redirects are not followed, so give the final URL",
        400 if method == Method::PUT && key.contains("rpc_meta") => {
            "Mooncake's servers do so when the key exists, so check that no other engine has this name"
        }
        401 | 403 => "check the user and password in the URL",
        404 | 405 => "check the URL's path, which is /metadata on Mooncake's servers",
        413 => "register fewer regions, or use the server in mooncake_master, which takes larger values",
        _ => "check the URL and the server's log",
    }
}

impl Store for Http {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call(Method::GET, key, None, Some(404))
    }

    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call(Method::PUT, key, Some(value), None).map(drop)
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.call(Method::DELETE, key, None, Some(404)).map(drop)
    }

    fn create(&self, key: &str, value: &[u8]) -> Result<bool> {
        self.call(Method::PUT, key, Some(value), Some(400)).map(|reply| reply.is_some())
    }

    fn delete_if(&self, key: &str, value: &[u8], companion: &str) -> Result<()> {
        removal::delete_if(self, key, value, companion, removal::LOCK_TIME)
    }
}
