//! Opening a stream: the hello and its answer, on the control thread.

use std::any::Any;
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use crate::base::error::{Result, error};
use crate::base::name::NAME_MAX_BYTES;
use crate::base::runtime::when_ready;
use crate::base::sys::{self, Socket};
use crate::directory::gate::{Gate, Visitor};
use crate::directory::shares::{Resource, Sender};
use crate::directory::tls::Venue;
use crate::directory::{Directory, PeerSocket, read_greeting, socket_error};
use crate::link::pipe::Pipe;
use crate::link::rdma::pipe::RdmaPipe;
use crate::link::rdma::{Offered, Rdma};
use crate::link::shm::{self, ShmPipe};
use crate::link::tls::pipe_over;
use crate::wire::Identity;
use crate::wire::stream::{Answer, Hello, MAGIC, RingOffer, VERSION, encode_greeting};

/// A connection that the target has welcomed.
pub struct Welcomed {
    pub pipe: Box<dyn Pipe>,
    pub identity: Identity,
    pub epoch: u64,
    /// The target's last fence against this engine's name came no later than this.
    pub fenced_by: Option<Instant>,
    pub horizon: u64,
    pub defers: bool,
}

/// A connection that has said hello and waits for its answer.
pub struct Caller {
    pub pipe: Box<dyn Pipe>,
    pub hello: Hello,
    /// This side's, if it takes up the hello's.
    pub ring: Option<RingOffer>,
    pub sender: Sender,
    /// What lives as long as the connection does, such as the shares that count against the peer.
    pub kept: Vec<Box<dyn Any + Send>>,
}

impl Welcomed {
    /// Makes the pipe only if the answer is a welcome.
    pub fn by(answer: Answer, pipe: impl FnOnce(Option<RingOffer>) -> Result<Box<dyn Pipe>>) -> Result<Self> {
        match answer {
            Answer::Welcome { version: VERSION, identity, epoch, epoch_age_us, horizon, defers, ring } => {
                let pipe = pipe(ring)?;
                // Every doubt moves it later: the answer's way here, and clocks that differ by a thousandth.
                let age = Duration::from_micros(epoch_age_us.map_or(0, |age| age - age / 1000));
                let fenced_by = pipe.now().checked_sub(age).filter(|_| epoch > 0);
                Ok(Self { pipe, identity, epoch, fenced_by, horizon, defers })
            }
            Answer::Welcome { version, .. } => {
                Err(error!(Protocol, "it chose stream version {version}, which was not offered"))
            }
            Answer::Refusal { reason } => Err(error!(Unreachable, "it refused the connection: {reason}")),
        }
    }
}

fn check_magic(start: &[u8]) -> Result<()> {
    if start == MAGIC { Ok(()) } else { Err(error!(Protocol, "it does not speak the Weir stream")) }
}

async fn read_answer(peer: &mut PeerSocket) -> Result<Answer> {
    check_magic(&peer.receive(MAGIC.len()).await.map_err(socket_error)?)?;
    read_greeting(peer).await
}

/// `rings` are those that the hello offers.
pub async fn dial_tcp(
    directory: &Directory,
    address: SocketAddr,
    hello: &Hello,
    rings: Option<Offered>,
) -> Result<Welcomed> {
    let mut peer = directory.connect(address).await?;
    peer.send(&encode_greeting(hello)).await.map_err(socket_error)?;
    let answer = read_answer(&mut peer).await?;
    let rings = match (&answer, rings) {
        (Answer::Welcome { ring: Some(far), .. }, Some(rings)) => Some(rings.connect(far.clone()).await?),
        _ => None,
    };
    Welcomed::by(answer, |far| {
        let tcp = pipe_over(peer).map_err(socket_error)?;
        let Some(_) = far else { return Ok(tcp) };
        let rings = rings.ok_or_else(|| error!(Protocol, "it took up a ring that was not offered"))?;
        Ok(Box::new(RdmaPipe::new(rings, tcp)))
    })
}

pub async fn dial_shm(directory: &Directory, target: Identity, hello: &Hello) -> Result<Welcomed> {
    let mut peer = shm::connect(target).map_err(socket_error)?.into();
    directory.prove_key(&mut peer, Venue::SameHost(&shm::socket_name(target))).await?;
    offer_memory(peer, hello).await
}

/// On a Unix socket whose other end is known to be the target.
pub async fn offer_memory(mut peer: PeerSocket, hello: &Hello) -> Result<Welcomed> {
    let memory = shm::create_memory().map_err(socket_error)?;
    peer.send(&encode_greeting(hello)).await.map_err(socket_error)?;
    let pass = || sys::send(peer.socket.as_raw_fd(), &[0], Some(memory.as_raw_fd()));
    when_ready(&peer.socket, pass).await.map_err(socket_error)?;
    let answer = read_answer(&mut peer).await?;
    Welcomed::by(answer, |_| Ok(Box::new(ShmPipe::initiator(peer.socket, &memory).map_err(socket_error)?)))
}

/// The port's server has already screened the visitor, and read the magic.
pub async fn greet_tcp(
    mut peer: PeerSocket,
    visitor: Visitor,
    gate: &Gate,
    rdma: Option<&Rdma>,
) -> Result<Caller> {
    let mut hello: Hello = read_greeting(&mut peer).await?;
    let tcp = pipe_over(peer).map_err(socket_error)?;
    let sender = Sender { origin: visitor.origin, identity: Some(hello.identity) };
    let mut taken_up = None;
    if let Some((far, rdma)) = hello.ring.take().zip(rdma)
        && let Ok(share) = gate.take(Resource::Rings, sender, 1)
    {
        match rdma.take_up_ring(&far, hello.extra).await {
            Ok(rings) => taken_up = Some((rings, share)),
            Err(why) if hello.extra => {
                log::info!("{}", why.context(format_args!("{} gets no ring", hello.name)))
            }
            Err(why) => log::warn!("{}", why.context(format_args!("{} gets TCP, not RDMA", hello.name))),
        }
    }
    let Some(((rings, ours), share)) = taken_up else { return Caller::new(tcp, hello, visitor, gate) };
    let mut caller = Caller::new(Box::new(RdmaPipe::new(rings, tcp)), hello, visitor, gate)?;
    caller.kept.push(Box::new(share));
    Ok(Caller { ring: Some(ours), ..caller })
}

/// `own` is this engine.
pub async fn greet_shm(socket: Socket, visitor: Visitor, gate: &Gate, own: Identity) -> Result<Caller> {
    let mut peer = PeerSocket::from(socket);
    check_magic(&gate.screen(&mut peer, &visitor, Venue::SameHost(&shm::socket_name(own))).await?)?;
    take_memory(peer, visitor, gate).await
}

/// On the socket that a pairing has given to a visitor of the RPC port.
pub async fn greet_paired(socket: Socket, visitor: Visitor, gate: &Gate) -> Result<Caller> {
    let mut peer = PeerSocket::from(socket);
    check_magic(&peer.receive(MAGIC.len()).await.map_err(socket_error)?)?;
    take_memory(peer, visitor, gate).await
}

async fn take_memory(mut peer: PeerSocket, visitor: Visitor, gate: &Gate) -> Result<Caller> {
    let (hello, socket) = (read_greeting(&mut peer).await?, peer.socket);
    let passed =
        when_ready(&socket, || sys::receive_passed(socket.as_raw_fd())).await.map_err(socket_error)?;
    let memory = passed.ok_or_else(|| error!(Protocol, "it passed no shared memory"))?;
    Caller::new(Box::new(ShmPipe::target(socket, &memory).map_err(socket_error)?), hello, visitor, gate)
}

impl Caller {
    fn new(pipe: Box<dyn Pipe>, hello: Hello, visitor: Visitor, gate: &Gate) -> Result<Self> {
        let sender = Sender { origin: visitor.origin, identity: Some(hello.identity) };
        let mut caller = Self { pipe, hello, ring: None, sender, kept: vec![Box::new(visitor)] };
        match gate.take(Resource::Streams, sender, 1) {
            Ok(share) => caller.kept.push(Box::new(share)),
            Err(why) => return caller.refuse(why.message()),
        }
        if !caller.hello.versions.contains(&VERSION) {
            caller
                .refuse(&format!("this engine speaks only version {VERSION} of the Weir stream; upgrade it"))
        } else if caller.hello.name.len() > NAME_MAX_BYTES {
            caller.refuse(&format!("the caller's name is longer than {NAME_MAX_BYTES} bytes"))
        } else {
            Ok(caller)
        }
    }

    /// An answer is far smaller than a new socket's buffer, so it never has to wait.
    pub fn answer(&mut self, answer: &Answer) -> Result<()> {
        let bytes = encode_greeting(answer);
        let sent = self.pipe.send_greeting(&bytes).map_err(socket_error)?;
        if sent == bytes.len() { Ok(()) } else { Err(error!(PeerLost, "it did not take its answer")) }
    }

    pub fn refuse<T>(&mut self, reason: &str) -> Result<T> {
        self.answer(&Answer::Refusal { reason: reason.to_owned() })?;
        Err(error!(Refused, "{reason}"))
    }
}
