//! HTTP requests to one server, for the HTTP store and for etcd's gateway.
//!
//! No proxy is used, whatever the environment says, and no redirect is followed.

use std::io::{self, Read, Write};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use ureq::Agent;
use ureq::config::Config;
use ureq::http::{Method, Request, Uri, header};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{
    Buffers, ConnectionDetails, Connector, LazyBuffers, NextTimeout, Transport,
};

use super::address::{Login, malformed};
use super::limits::{CALL_TIME_MAX, IDLE_CONNECTIONS_MAX, REPLY_MAX_BYTES};
use super::socket::{self, Connection, Endpoint};
use crate::base::name::Name;

pub struct Server {
    /// `scheme://host:port`, safe to show.
    pub origin: String,
    name: Name,
    authorization: Option<String>,
    /// Made at the first call, because it reads the root certificates.
    agent: OnceLock<Agent>,
}

pub struct Reply {
    pub status: u16,
    pub body: Vec<u8>,
}

impl Server {
    pub fn new(name: Name, secure: bool, login: Option<Login>) -> crate::base::error::Result<Self> {
        if secure && !cfg!(feature = "https") {
            return Err(malformed(
                "asks for https://, which this build lacks",
                "build with the `https` feature",
            ));
        }
        // An IPv6 zone means nothing to the server.
        let host = name.host.split('%').next().unwrap_or_default().to_owned();
        let origin =
            format!("{}://{}", if secure { "https" } else { "http" }, Name { host, port: name.port });
        let authorization = login.map(|Login { username, password }| {
            format!("Basic {}", BASE64_STANDARD.encode([username, password].join(&b':')))
        });
        Ok(Self { origin, name, authorization, agent: OnceLock::new() })
    }

    /// The error is a cause and its cure.
    pub fn call(&self, method: Method, target: &str, json: Option<&[u8]>) -> Result<Reply, String> {
        let began = Instant::now();
        let agent = self.agent()?;
        match self.attempt(agent, &method, target, json, None) {
            Err(ureq::Error::Io(why)) if socket::is_hang_up(&why) => self.attempt(
                agent,
                &method,
                target,
                json,
                Some(CALL_TIME_MAX.saturating_sub(began.elapsed())),
            ),
            result => result,
        }
        .map_err(explain)
    }

    fn attempt(
        &self,
        agent: &Agent,
        method: &Method,
        target: &str,
        json: Option<&[u8]>,
        retry_within: Option<Duration>,
    ) -> Result<Reply, ureq::Error> {
        let mut request = Request::builder().method(method).uri(format!("{}{target}", self.origin));
        if let Some(authorization) = &self.authorization {
            request = request.header(header::AUTHORIZATION, authorization);
        }
        match json {
            Some(json) => {
                run(agent, request.header(header::CONTENT_TYPE, "application/json").body(json)?, retry_within)
            }
            None => run(agent, request.body(())?, retry_within),
        }
    }

    fn agent(&self) -> Result<&Agent, String> {
        if let Some(agent) = self.agent.get() {
            return Ok(agent);
        }
        let config = Config::builder()
            .proxy(None)
            .max_redirects(0)
            .http_status_as_error(false)
            .timeout_global(Some(CALL_TIME_MAX))
            .max_idle_connections_per_host(IDLE_CONNECTIONS_MAX)
            .user_agent(concat!("weir/", env!("CARGO_PKG_VERSION")));
        let dialer = Dialer(Endpoint::new(self.name.clone()));
        #[cfg(feature = "https")]
        let (config, dialer) = (
            if self.origin.starts_with("https") { config.tls_config(super::tls::config()?) } else { config },
            dialer.chain(ureq::unversioned::transport::RustlsConnector::default()),
        );
        Ok(self.agent.get_or_init(|| Agent::with_parts(config.build(), dialer, LeftToDialer)))
    }
}

fn run(
    agent: &Agent,
    mut request: Request<impl ureq::AsSendBody>,
    retry_within: Option<Duration>,
) -> Result<Reply, ureq::Error> {
    if retry_within.is_some() {
        // The other kept connections are as stale as the one that failed.
        request = agent
            .configure_request(request)
            .timeout_global(retry_within)
            .max_idle_age(Duration::ZERO)
            .build();
    }
    let mut response = agent.run(request)?;
    let body = response.body_mut().with_config().limit(REPLY_MAX_BYTES as u64).read_to_vec()?;
    Ok(Reply { status: response.status().as_u16(), body })
}

/// ureq's own words are left out, because they can quote the request or the reply.
fn explain(failure: ureq::Error) -> String {
    match failure {
        ureq::Error::Io(why) => {
            #[cfg(feature = "https")]
            if let Some(explanation) = super::tls::explain(&why) {
                return explanation;
            }
            socket::explain(&why)
        }
        ureq::Error::Timeout(_) => socket::explain(&io::ErrorKind::TimedOut.into()),
        ureq::Error::BodyExceedsLimit(_) => {
            format!("its reply is longer than {} MiB; check the address", REPLY_MAX_BYTES >> 20)
        }
        ureq::Error::Http(_) | ureq::Error::BadUri(_) => "the URL is too long; use a shorter name".into(),
        #[cfg(feature = "https")]
        ureq::Error::Tls(_) | ureq::Error::Rustls(_) => {
            "TLS cannot be used with that host; check its name".into()
        }
        _ => "its reply is not valid HTTP; check the scheme and the port".into(),
    }
}

/// ureq's resolver would start a thread for every request, even on a kept connection.
#[derive(Debug)]
struct LeftToDialer;

impl Resolver for LeftToDialer {
    fn resolve(&self, _: &Uri, _: &Config, _: NextTimeout) -> Result<ResolvedSocketAddrs, ureq::Error> {
        Ok(self.empty())
    }
}

/// Gives ureq connections that keep to a deadline, also while a server reads slowly.
#[derive(Debug)]
struct Dialer(Endpoint);

#[derive(Debug)]
struct Dialed {
    connection: Connection,
    buffers: LazyBuffers,
}

fn deadline(timeout: NextTimeout) -> Instant {
    Instant::now() + CALL_TIME_MAX.min(*timeout.after)
}

impl Connector for Dialer {
    type Out = Dialed;

    fn connect(&self, details: &ConnectionDetails, _: Option<()>) -> Result<Option<Dialed>, ureq::Error> {
        let buffers =
            LazyBuffers::new(details.config.input_buffer_size(), details.config.output_buffer_size());
        Ok(Some(Dialed { connection: self.0.connect(deadline(details.timeout))?, buffers }))
    }
}

impl Transport for Dialed {
    fn buffers(&mut self) -> &mut dyn Buffers {
        &mut self.buffers
    }

    fn transmit_output(&mut self, amount: usize, timeout: NextTimeout) -> Result<(), ureq::Error> {
        self.connection.deadline = deadline(timeout);
        Ok(self.connection.write_all(&self.buffers.output()[..amount])?)
    }

    fn await_input(&mut self, timeout: NextTimeout) -> Result<bool, ureq::Error> {
        self.connection.deadline = deadline(timeout);
        let count = self.connection.read(self.buffers.input_append_buf())?;
        self.buffers.input_appended(count);
        Ok(count > 0)
    }

    fn is_open(&mut self) -> bool {
        self.connection.is_quiet()
    }
}
