//! Host names to addresses. `getaddrinfo` blocks, so it runs on threads that live only while it does.

use std::collections::VecDeque;
use std::net::{SocketAddr, ToSocketAddrs};
use std::sync::{Arc, Mutex};

use crate::base::error::{Result, error};
use crate::base::name::Name;
use crate::base::promise::Promise;
use crate::base::sync::lock;
use crate::base::sys;

const THREADS_MAX: usize = 4;
const QUEUE_MAX: usize = 65_536;

type Answer = Result<Vec<SocketAddr>>;

#[derive(Default)]
pub struct Resolver(Mutex<Queue>);

#[derive(Default)]
struct Queue {
    waiting: VecDeque<(String, u16, Promise<Answer>)>,
    threads: usize,
}

fn look_up(host: &str, port: u16) -> Answer {
    let addresses = (host, port).to_socket_addrs();
    addresses.map(Iterator::collect).map_err(|why| error!(Unreachable, "cannot resolve {host:?}: {why}"))
}

impl Resolver {
    pub async fn resolve(self: &Arc<Self>, name: &Name, default_port: u16) -> Answer {
        let port = name.port.unwrap_or(default_port);
        if name.is_numeric() {
            return look_up(&name.host, port);
        }
        let answer = Promise::default();
        {
            let mut queue = lock(&self.0);
            if queue.waiting.len() == QUEUE_MAX {
                return Err(error!(Limit, "{QUEUE_MAX} name look-ups are waiting; check the DNS server"));
            }
            if queue.threads < THREADS_MAX {
                let resolver = self.clone();
                sys::spawn_thread("weir-resolve", move || resolver.work())
                    .map_err(|why| error!(Internal, "cannot start a thread: {why}"))?;
                queue.threads += 1;
            }
            queue.waiting.push_back((name.host.clone(), port, answer.clone()));
        }
        answer.get().await
    }

    fn work(&self) {
        loop {
            let mut queue = lock(&self.0);
            let Some((host, port, answer)) = queue.waiting.pop_front() else {
                queue.threads -= 1;
                return;
            };
            drop(queue);
            if !answer.is_abandoned() {
                answer.set(look_up(&host, port));
            }
        }
    }
}
