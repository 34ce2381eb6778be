//! Redis: plain string keys, over a few kept connections.

use std::fmt;
use std::io::{self, BufReader, Write};
use std::sync::Mutex;
use std::time::Instant;

use super::address::{Login, host_and_port, malformed, split_login};
use super::limits::{CALL_TIME_MAX, IDLE_CONNECTIONS_MAX};
use super::resp::{self, Reply};
use super::socket::{self, Connection, Endpoint};
use super::{Store, removal};
use crate::base::error::{Result, error};
use crate::base::sync::lock;

/// From `MC_REDIS_USERNAME`, `MC_REDIS_PASSWORD` and `MC_REDIS_DB_INDEX`. What the URL says wins.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct RedisLogin {
    pub username: Option<String>,
    pub password: Option<String>,
    pub database: Option<u32>,
}

impl fmt::Debug for RedisLogin {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        out.debug_struct("RedisLogin").field("database", &self.database).finish_non_exhaustive()
    }
}

const DEFAULT_PORT: u16 = 6379;

const CHECK_LOGIN: &str =
    "check the login in redis://user:password@host, or in MC_REDIS_USERNAME and MC_REDIS_PASSWORD";

/// The first words of Redis's errors, and what to do about each.
const CURES: [(&str, &str); 10] = [
    ("NOAUTH", CHECK_LOGIN),
    ("WRONGPASS", CHECK_LOGIN),
    ("NOPERM", "allow this user SELECT, and GET, SET and DEL on mooncake/*"),
    ("WRONGTYPE", "another program uses this key, so choose another database or cluster id"),
    ("READONLY", "name the primary, not a replica"),
    ("MOVED", "name a single server, as Redis Cluster is not supported"),
    ("LOADING", "wait until it has started"),
    ("OOM", "raise its maxmemory"),
    ("MISCONF", "see its log for why it cannot save"),
    ("DENIED", "give it a password, or turn its protected mode off"),
];

type Session = BufReader<Connection>;

pub struct Redis {
    /// Safe to show.
    url: String,
    endpoint: Endpoint,
    login: Option<Login>,
    database: u32,
    /// Logged in, with the database selected and no reply outstanding.
    idle: Mutex<Vec<Session>>,
}

impl Redis {
    /// `text` is what follows the scheme.
    pub fn parse(text: &str, defaults: RedisLogin) -> Result<Self> {
        let (login, rest) = split_login(text);
        let (host, database) = rest.split_once('/').unwrap_or((rest, ""));
        if rest.contains('?') {
            return Err(malformed(
                "has a query, which Redis does not take",
                "write redis://user:password@host:port/0",
            ));
        }
        let name = host_and_port(host, Some(DEFAULT_PORT))?;
        let database = match database.trim().trim_end_matches('/') {
            "" => defaults.database.unwrap_or(0),
            digits => digits.parse().map_err(|_| {
                malformed(
                    "has a path that is no database number",
                    "leave it out, or write redis://user:password@host:port/0",
                )
            })?,
        };
        let given = login.unwrap_or_default();
        let names_user = !given.username.is_empty();
        let or = |given: Vec<u8>, default: Option<String>| {
            if given.is_empty() { default.unwrap_or_default().into_bytes() } else { given }
        };
        let login = Login {
            username: or(given.username, defaults.username),
            password: or(given.password, defaults.password),
        };
        Ok(Self {
            url: format!("redis://{name}/{database}"),
            endpoint: Endpoint::new(name),
            // As in stock, MC_REDIS_USERNAME does nothing without a password.
            login: (names_user || !login.password.is_empty()).then_some(login),
            database,
            idle: Mutex::default(),
        })
    }

    /// `expect` picks the result out of the reply, and gives `None` if it is of the wrong type.
    fn call<T>(&self, verb: &str, key: &str, rest: &[&[u8]], expect: fn(Reply) -> Option<T>) -> Result<T> {
        let deadline = Instant::now() + CALL_TIME_MAX;
        let words = [&[verb.as_bytes(), key.as_bytes()], rest].concat();
        // Any failure drops the session, since the next reply on it could be this call's.
        let attempt = |mut session: Session| {
            session.get_mut().deadline = deadline;
            let reply = self.exchange(&mut session, &words, "check its log")?;
            let result = expect(reply).ok_or_else(resp::foreign)?;
            let mut idle = lock(&self.idle);
            if idle.len() < IDLE_CONNECTIONS_MAX {
                idle.push(session);
            }
            Ok(result)
        };
        let kept = lock(&self.idle).pop().filter(|session| session.get_ref().is_quiet());
        match kept.map(attempt) {
            Some(result) if !result.as_ref().is_err_and(socket::is_hang_up) => result,
            _ => self.connect(deadline).and_then(attempt),
        }
        .map_err(|why| {
            error!(
                Store,
                "the metadata store {} failed to {verb} {key:?}: {}",
                self.url,
                socket::explain(&why)
            )
        })
    }

    fn connect(&self, deadline: Instant) -> io::Result<Session> {
        let mut session = BufReader::new(self.endpoint.connect(deadline)?);
        let mut prepare = |words: &[&[u8]], cure| match self.exchange(&mut session, words, cure)? {
            Reply::Ok => Ok(()),
            _ => Err(resp::foreign()),
        };
        match &self.login {
            Some(login) if login.username.is_empty() => prepare(&[b"AUTH", &login.password], CHECK_LOGIN)?,
            Some(login) => prepare(&[b"AUTH", &login.username, &login.password], CHECK_LOGIN)?,
            None => {}
        }
        if self.database != 0 {
            let cure = "check the database number in the URL or in MC_REDIS_DB_INDEX";
            prepare(&[b"SELECT", self.database.to_string().as_bytes()], cure)?;
        }
        Ok(session)
    }

    /// `cure` is for a refusal that has none of its own.
    fn exchange(&self, session: &mut Session, words: &[&[u8]], cure: &str) -> io::Result<Reply> {
        session.get_mut().write_all(&resp::encode(words))?;
        let text = match resp::read(session)? {
            Reply::Refusal(text) => text,
            reply if session.buffer().is_empty() => return Ok(reply),
            _ => return Err(resp::foreign()),
        };
        let known = CURES.into_iter().find(|(code, _)| text.split(' ').next() == Some(code));
        let (code, cure) = known.unwrap_or(("ERR", cure));
        // Redis quotes the arguments of a command that it does not know, AUTH included.
        let shown = if self.login.is_some() { code } else { &text };
        Err(io::Error::other(format!("it refused {} ({shown:.200}); {cure}", words[0].escape_ascii())))
    }
}

impl Store for Redis {
    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.call("GET", key, &[], |reply| if let Reply::Value(value) = reply { Some(value) } else { None })
    }

    fn put(&self, key: &str, value: &[u8]) -> Result<()> {
        self.call("SET", key, &[value], |reply| matches!(reply, Reply::Ok).then_some(()))
    }

    fn delete(&self, key: &str) -> Result<()> {
        self.call("DEL", key, &[], |reply| matches!(reply, Reply::Integer).then_some(()))
    }

    fn create(&self, key: &str, value: &[u8]) -> Result<bool> {
        self.call("SET", key, &[value, b"NX"], |reply| match reply {
            Reply::Ok => Some(true),
            Reply::Value(None) => Some(false),
            _ => None,
        })
    }

    fn delete_if(&self, key: &str, value: &[u8], companion: &str) -> Result<()> {
        removal::delete_if(self, key, value, companion, removal::LOCK_TIME)
    }
}
