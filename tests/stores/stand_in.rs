//! A server on a store's port that does whatever a test tells it to.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, JoinHandle};

use crate::server::Kind;

pub struct StandIn {
    port: u16,
    stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl StandIn {
    /// `serve` gets each connection, on a thread of its own.
    pub fn start(port: u16, serve: impl Fn(TcpStream) -> io::Result<()> + Send + Sync + 'static) -> Self {
        let listener = TcpListener::bind(("127.0.0.1", port)).unwrap();
        let (stopping, serve) = (Arc::<AtomicBool>::default(), Arc::new(serve));
        let stop = stopping.clone();
        let thread = thread::spawn(move || {
            for stream in listener.incoming().take_while(|_| !stop.load(SeqCst)).flatten() {
                let serve = serve.clone();
                thread::spawn(move || serve(stream));
            }
        });
        Self { port, stopping, thread: Some(thread) }
    }

    /// Answers the first bytes on each connection with `reply` of them, and says no more.
    pub fn answering(port: u16, reply: impl Fn(&[u8]) -> Vec<u8> + Send + Sync + 'static) -> Self {
        Self::start(port, move |mut stream| {
            let request = receive(&mut stream)?;
            stream.write_all(&reply(&request))?;
            stream.shutdown(std::net::Shutdown::Write)?;
            io::copy(&mut stream, &mut io::sink()).map(drop)
        })
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        self.stopping.store(true, SeqCst);
        let _ = TcpStream::connect(("127.0.0.1", self.port));
        let _ = self.thread.take().unwrap().join();
    }
}

/// Whatever arrives next.
pub fn receive(stream: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; 1 << 16];
    let count = stream.read(&mut bytes)?;
    if count == 0 { Err(io::ErrorKind::UnexpectedEof.into()) } else { Ok(bytes[..count].to_vec()) }
}

/// The next small request, whole. Redis's AUTH and SELECT are granted on the way.
pub fn next_request(stream: &mut TcpStream) -> io::Result<String> {
    let mut request = String::new();
    loop {
        request += &String::from_utf8_lossy(&receive(stream)?);
        if request.contains("\r\nAUTH\r\n") || request.contains("\r\nSELECT\r\n") {
            stream.write_all(b"+OK\r\n")?;
            request.clear();
        } else if !request.starts_with("POST") || request.ends_with('}') {
            return Ok(request);
        }
    }
}

pub fn http_reply(status: u16, body: &str) -> Vec<u8> {
    format!("HTTP/1.1 {status} X\r\nContent-Length: {}\r\n\r\n{body}", body.len()).into()
}

/// How a store of this kind says that a key is absent.
pub fn absent(kind: Kind) -> Vec<u8> {
    match kind {
        Kind::Redis => b"$-1\r\n".into(),
        Kind::Etcd => http_reply(200, r#"{"header":{}}"#),
        _ => http_reply(404, ""),
    }
}

type ReplyTo = fn(&[u8]) -> Vec<u8>;

/// Replies that no store gives. Several echo the request, and so the password.
pub const NONSENSE: &[ReplyTo] = &[
    |_| Vec::new(),
    |_| (0..=255).rev().cycle().take(100_000).collect(),
    |_| vec![b'+'; 1 << 20],
    |request| request.into(),
    |request| http_reply(500, &String::from_utf8_lossy(request)),
    |request| format!("HTTP/1.1 500 X\r\nContent-Type: {}\r\n\r\n", request.escape_ascii()).into(),
    |request| format!("-ERR unknown command {}\r\n", request.escape_ascii()).into(),
    |_| b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{\"cut\":".into(),
    |_| b"HTTP/1.1 200 OK\r\nContent-Length: -1\r\n\r\n".into(),
    |_| b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n".into(),
    |_| b"HTTP/1.1 302 Found\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n".into(),
    |_| http_reply(204, ""),
    |_| b"$18446744073709551615\r\n".into(),
    |_| b"*1\r\n*1\r\n*1\r\n".into(),
];

/// Copies for as long as `go_on` agrees. Not `io::copy`, whose splice can raise SIGPIPE.
pub fn forward(
    from: &mut TcpStream,
    to: &mut TcpStream,
    mut go_on: impl FnMut(&[u8]) -> bool,
) -> io::Result<()> {
    to.set_nodelay(true)?;
    loop {
        let bytes = receive(from)?;
        if !go_on(&bytes) {
            return Ok(());
        }
        to.write_all(&bytes)?;
    }
}
