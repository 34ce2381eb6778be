//! One request to a metrics port.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use ureq::config::Config;
use ureq::http::{Response, StatusCode, Uri};
use ureq::unversioned::resolver::{ResolvedSocketAddrs, Resolver};
use ureq::unversioned::transport::{NextTimeout, TcpConnector};
use ureq::{Agent, Body};

use crate::base::metrics::Report;
use crate::base::name::Name;
use crate::base::sys;

use crate::tool::failure::{Result, failure};

const LIMIT: Duration = Duration::from_secs(10);
/// Many times the report of a full table of peers.
const ANSWER_MAX_BYTES: u64 = 64 << 20;

/// Ports of a range that are asked side by side, so that frozen engines hold the rest up only once.
const PORTS_AT_ONCE: usize = 64;

/// The answer of each port in the range on which something listens. Fails if none gave a report.
pub fn fetch_all(host: &str, ports: &RangeInclusive<u16>) -> Result<BTreeMap<u16, Result<Report>>> {
    let mut answers = BTreeMap::new();
    for some in Vec::from_iter(ports.clone()).chunks(PORTS_AT_ONCE) {
        let asked = std::thread::scope(|scope| {
            let threads =
                Vec::from_iter(some.iter().map(|&port| scope.spawn(move || (port, ask(host, port)))));
            Vec::from_iter(threads.into_iter().map(|thread| thread.join().expect("asking does not panic")))
        });
        let is_refusal = |why: &io::Error| why.kind() == ErrorKind::ConnectionRefused;
        let is_host_silent =
            asked.iter().all(|(_, answer)| answer.as_ref().is_err_and(|why| !is_refusal(why)));
        let listening = asked.into_iter().filter(|(_, answer)| !answer.as_ref().is_err_and(is_refusal));
        answers.extend(listening.map(|(port, answer)| (port, read_report(host, port, answer))));
        if is_host_silent {
            break;
        }
    }
    if answers.values().any(Result::is_ok) {
        return Ok(answers);
    }
    let (first, last) = ports.clone().into_inner();
    let (noun, ports) =
        if first == last { ("port", first.to_string()) } else { ("ports", format!("{first}-{last}")) };
    Err(answers.into_values().find_map(Result::err).unwrap_or_else(|| {
        failure!(
            Unreachable,
            "nothing listens on {noun} {ports} of {host}; start the engine with WEIR_METRICS_PORT={ports}, and use the \
             host in its name or WEIR_BIND. `weir list` on that host shows its engines' metrics ports"
        )
    }))
}

fn read_report(host: &str, port: u16, answer: io::Result<Vec<u8>>) -> Result<Report> {
    let place = format!("port {port} of {host}");
    let wrong_port = "give the engine's WEIR_METRICS_PORT, not the port in its name";
    let answer = answer.map_err(|why| match why.kind() {
        ErrorKind::ConnectionReset | ErrorKind::BrokenPipe | ErrorKind::UnexpectedEof => {
            failure!(Unreachable, "{place} hung up; {wrong_port}")
        }
        ErrorKind::PermissionDenied => failure!(Unreachable, "{place} refused: {why}"),
        ErrorKind::WouldBlock | ErrorKind::TimedOut => {
            failure!(
                Unreachable,
                "{place} did not answer within {LIMIT:?}; is the engine frozen, or a firewall in the way?"
            )
        }
        _ => failure!(Unreachable, "cannot ask {place}: {why}"),
    })?;
    serde_json::from_slice(&answer)
        .map_err(|_| failure!(Failed, "{place} answered, but not with Weir's metrics; {wrong_port}"))
}

/// ureq's own resolver takes no IPv6 zone.
#[derive(Debug)]
struct Addresses(Vec<SocketAddr>);

impl Resolver for Addresses {
    fn resolve(
        &self,
        _: &Uri,
        _: &Config,
        _: NextTimeout,
    ) -> std::result::Result<ResolvedSocketAddrs, ureq::Error> {
        let mut first = self.empty();
        self.0.iter().for_each(|&address| _ = first.try_push(address));
        Ok(first)
    }
}

/// The body of the answer, which is empty if that is not HTTP.
fn ask(host: &str, port: u16) -> io::Result<Vec<u8>> {
    let config = Config::builder()
        .proxy(None)
        .max_redirects(0)
        .http_status_as_error(false)
        .timeout_global(Some(LIMIT))
        .build();
    let addresses = Addresses(sys::resolve(host, port).map_err(io::Error::other)?);
    let agent = Agent::with_parts(config, TcpConnector::default(), addresses);
    let url = format!("http://{}/metrics.json", Name { host: host.into(), port: Some(port) });
    let read = |answer: Response<Body>| {
        let is_refusal = answer.status() == StatusCode::FORBIDDEN;
        answer.into_body().with_config().limit(ANSWER_MAX_BYTES).read_to_vec().map(|body| (is_refusal, body))
    };
    match agent.get(url).call().and_then(read) {
        Ok((true, why)) => {
            Err(io::Error::new(ErrorKind::PermissionDenied, String::from_utf8_lossy(&why).trim()))
        }
        Err(ureq::Error::Io(why)) => Err(why),
        Err(ureq::Error::Timeout(_)) => Err(ErrorKind::TimedOut.into()),
        answer => Ok(answer.unwrap_or_default().1),
    }
}
