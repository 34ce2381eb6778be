//! `WEIR_METRICS_PORT`: just enough HTTP for Prometheus and `weir stats`.
//!
//! It has a thread of its own, so that no client and no long report holds up a handshake.

use std::cmp::Reverse;
use std::io;
use std::net::IpAddr;
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use super::context::{Context, cannot_start};
use super::metrics::report;
use crate::base::counters::Counter;
use crate::base::error::{Error, Result};
use crate::base::promise::Promise;
use crate::base::runtime::{Runtime, send_all, sleep, unless, when_ready, within};
use crate::base::settings::Settings;
use crate::base::sys::{self, Socket};
use crate::directory::admission::Standing;
use crate::directory::server::listen;

/// One more takes another's place, so that clients that linger cannot keep a scraper out.
const CLIENTS_MAX: usize = 16;
const REQUEST_MAX_BYTES: usize = 8 << 10;
const HEADERS_MAX: usize = 128;
/// Prometheus' own default for a scrape.
const CLIENT_LIMIT: Duration = Duration::from_secs(10);

pub struct MetricsPort {
    runtime: Runtime,
}

struct Client {
    address: IpAddr,
    is_being_answered: Arc<AtomicBool>,
    dismissal: Promise<()>,
}

/// Dismisses one from the address that has the most: if possible one that is idle, and else the oldest.
fn make_room(clients: &mut Vec<Client>) {
    clients.retain(|client| !client.dismissal.is_abandoned());
    let claim = |client: &Client| {
        let seats = clients.iter().filter(|other| other.address == client.address).count();
        (Reverse(seats), client.is_being_answered.load(Relaxed))
    };
    if let Some(weakest) = (0..clients.len()).min_by_key(|&place| claim(&clients[place]))
        && clients.len() >= CLIENTS_MAX
    {
        clients.remove(weakest).dismissal.set(());
    }
}

impl MetricsPort {
    pub fn stop(&self) {
        self.runtime.stop();
    }

    /// A port that is taken is no reason to move no KV cache, so it is only logged.
    pub fn open(context: &Arc<Context>) -> Result<Option<Self>> {
        let Some(ports) = context.settings.metrics_ports.clone() else { return Ok(None) };
        let (lowest, highest) = ports.clone().into_inner();
        let Ok((listener, number)) =
            listen(&context.address, &[], 0, &Settings { rpc_ports: ports, ..context.settings.clone() })
        else {
            log::warn!(
                "serving no metrics: cannot listen on any port from {lowest} to {highest}; \
                 give WEIR_METRICS_PORT a range with a free port for each engine on this host"
            );
            return Ok(None);
        };
        let runtime = Runtime::start_as("weir-metrics").map_err(cannot_start)?;
        context.notes.metrics_port.get_or_init(|| number);
        runtime.spawn(accept_clients(context.clone(), listener, runtime.clone()));
        Ok(Some(Self { runtime }))
    }
}

async fn accept_clients(context: Arc<Context>, listener: Socket, runtime: Runtime) {
    let (mut clients, mut strangers, mut has_refused) = (Vec::new(), Vec::new(), false);
    loop {
        let Ok(socket) = when_ready(&listener, || listener.accept()).await else {
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        if let Ok(Some(address)) = socket.peer_address() {
            let (address, standing) =
                (address.ip().to_canonical(), context.directory.admission.judge(&socket));
            if let Err(why) = &standing {
                context.counters.add(Counter::AccessRefusals, 1);
                if !std::mem::replace(&mut has_refused, true) {
                    log::warn!("refused metrics (logged once; see access.refusals): {why}");
                }
            }
            let (answering, dismissal) = (Arc::<AtomicBool>::default(), Promise::default());
            // Apart, so that strangers cannot take a scraper's place.
            let clients = if standing.is_ok() { &mut clients } else { &mut strangers };
            make_room(clients);
            clients.push(Client {
                address,
                is_being_answered: answering.clone(),
                dismissal: dismissal.clone(),
            });
            let refusal = match standing {
                Ok(Standing::Admitted | Standing::OwnUser) => None,
                Ok(Standing::Gone(why)) | Err(why) => Some(why),
            };
            let context = context.clone();
            runtime.spawn(unless(dismissal, async move {
                within(CLIENT_LIMIT, answer_client(&context, socket, refusal, &answering)).await;
            }));
        }
        // Each client gets its turn before the next is let in.
        sleep(Duration::from_micros(100)).await;
    }
}

async fn answer_client(
    context: &Context,
    socket: Socket,
    refusal: Option<Error>,
    answering: &AtomicBool,
) -> io::Result<()> {
    const PLAIN: &str = "text/plain; charset=utf-8";
    let request = read_request(&socket).await?;
    let request =
        request.as_ref().map(|[method, target]| (&**method, target.split('?').next().unwrap_or_default()));
    let refusal = refusal.map(|why| ("403 Forbidden", PLAIN, format!("{why}\n")));
    let (status, kind, body) = refusal.unwrap_or_else(|| match request {
        Err(httparse::Error::TooManyHeaders) => (
            "431 Request Header Fields Too Large",
            PLAIN,
            format!("Send at most {REQUEST_MAX_BYTES} bytes and {HEADERS_MAX} headers.\n"),
        ),
        Err(_) => ("400 Bad Request", PLAIN, "This port speaks only HTTP.\n".into()),
        Ok(("GET" | "HEAD", "/metrics")) => {
            ("200 OK", "text/plain; version=0.0.4; charset=utf-8", report(context).to_prometheus())
        }
        Ok(("GET" | "HEAD", "/metrics.json")) => ("200 OK", "application/json", report(context).to_json()),
        Ok(("GET" | "HEAD", _)) => ("404 Not Found", PLAIN, "Ask for /metrics or /metrics.json.\n".into()),
        _ => ("405 Method Not Allowed", PLAIN, "Use GET.\n".into()),
    });
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {kind}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\n\
         X-Content-Type-Options: nosniff\r\nConnection: close\r\n\r\n",
        body.len()
    );
    answering.store(true, Relaxed);
    send_all(&socket, (head + if matches!(request, Ok(("HEAD", _))) { "" } else { &body }).as_bytes())
        .await?;
    answering.store(false, Relaxed);
    sys::finish_sending(socket.as_raw_fd());
    // Closing with bytes unread would reset the connection, and the answer could be lost.
    for _ in 0..16 {
        receive_some(&socket, &mut [0; 4096]).await?;
    }
    Ok(())
}

async fn receive_some(socket: &Socket, bytes: &mut [u8]) -> io::Result<usize> {
    when_ready(socket, || sys::receive(socket.as_raw_fd(), bytes)).await
}

/// The method and the target, once the headers have ended.
async fn read_request(socket: &Socket) -> io::Result<std::result::Result<[String; 2], httparse::Error>> {
    let (mut bytes, mut filled) = (vec![0; REQUEST_MAX_BYTES], 0);
    while filled < bytes.len() {
        filled += receive_some(socket, &mut bytes[filled..]).await?;
        let mut headers = [httparse::EMPTY_HEADER; HEADERS_MAX];
        let mut request = httparse::Request::new(&mut headers);
        let status = request.parse(&bytes[..filled]);
        if status != Ok(httparse::Status::Partial) {
            return Ok(
                status.map(|_| [request.method, request.path].map(|word| word.unwrap_or_default().into()))
            );
        }
    }
    Ok(Err(httparse::Error::TooManyHeaders))
}
