//! Opening a stream: the hello and its answer, on the control thread.

use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::{Duration, Instant};

use serde::de::DeserializeOwned;

use crate::base::error::{Error, Result, error};
use crate::base::name::NAME_MAX_BYTES;
use crate::base::runtime::{receive, send_all, when_ready};
use crate::base::sys::{self, Socket};
use crate::directory::{Directory, socket_error};
use crate::link::pipe::Pipe;
use crate::link::rdma::Rdma;
use crate::link::rdma::pipe::{RdmaPipe, Rings};
use crate::link::shm::{self, ShmPipe};
use crate::link::tcp::TcpPipe;
use crate::wire::stream::{Answer, GREETING_MAX_BYTES, Hello, MAGIC, RingOffer, VERSION, encode_greeting};
use crate::wire::{Identity, rpc};

/// A connection that the target has welcomed.
pub struct Welcomed {
    pub pipe: Box<dyn Pipe>,
    pub identity: Identity,
    pub epoch: u64,
    /// The target's last fence against this engine's name came no later than this.
    pub fenced_by: Option<Instant>,
    pub horizon: u64,
}

/// A connection that has said hello and waits for its answer.
pub struct Caller {
    pub pipe: Box<dyn Pipe>,
    pub hello: Hello,
    /// This side's, if it takes up the hello's.
    pub ring: Option<RingOffer>,
}

async fn read_magic(socket: &Socket) -> Result<()> {
    let start = receive(socket, MAGIC.len()).await.map_err(socket_error)?;
    if start == MAGIC { Ok(()) } else { Err(error!(Protocol, "it does not speak the Weir stream")) }
}

async fn read_after_magic<T: DeserializeOwned>(socket: &Socket) -> Result<T> {
    let prefix = receive(socket, 4).await.map_err(socket_error)?;
    let length = u32::from_le_bytes(prefix.try_into().expect("four bytes were read")) as usize;
    if length > GREETING_MAX_BYTES {
        return Err(error!(
            Protocol,
            "it sent a greeting of {length} bytes; the limit is {GREETING_MAX_BYTES}"
        ));
    }
    rpc::decode_json(&receive(socket, length).await.map_err(socket_error)?)
}

/// Makes the pipe only once the target has welcomed it.
async fn read_answer(
    socket: Socket,
    pipe: impl FnOnce(Socket, Option<RingOffer>) -> Result<Box<dyn Pipe>>,
) -> Result<Welcomed> {
    read_magic(&socket).await?;
    match read_after_magic(&socket).await? {
        Answer::Welcome { version: VERSION, identity, epoch, epoch_age_us, horizon, ring } => {
            // Every doubt moves it later: the answer's way here, and clocks that differ by a thousandth.
            let age = Duration::from_micros(epoch_age_us.map_or(0, |age| age - age / 1000));
            let fenced_by = Instant::now().checked_sub(age).filter(|_| epoch > 0);
            Ok(Welcomed { pipe: pipe(socket, ring)?, identity, epoch, fenced_by, horizon })
        }
        Answer::Welcome { version, .. } => {
            Err(error!(Protocol, "it chose stream version {version}, which was not offered"))
        }
        Answer::Refusal { reason } => Err(error!(Unreachable, "it refused the connection: {reason}")),
    }
}

/// `rings` are those that the hello offers.
pub async fn dial_tcp(
    directory: &Directory,
    address: SocketAddr,
    hello: &Hello,
    rings: Option<Rings>,
) -> Result<Welcomed> {
    let socket = directory.connect(address).await?;
    send_all(&socket, &encode_greeting(hello)).await.map_err(socket_error)?;
    read_answer(socket, |socket, far| {
        let tcp = TcpPipe::new(socket).map_err(socket_error)?;
        let Some(far) = far else { return Ok(Box::new(tcp)) };
        let mut rings = rings.ok_or_else(|| error!(Protocol, "it took up a ring that was not offered"))?;
        rings.connect(&far)?;
        Ok(Box::new(RdmaPipe::new(rings, tcp)))
    })
    .await
}

pub async fn dial_shm(target: Identity, hello: &Hello) -> Result<Welcomed> {
    let socket = shm::connect(target).map_err(socket_error)?;
    let memory = shm::create_memory().map_err(socket_error)?;
    send_all(&socket, &encode_greeting(hello)).await.map_err(socket_error)?;
    let pass = || sys::send(socket.as_raw_fd(), &[0], Some(memory.as_raw_fd()));
    when_ready(&socket, pass).await.map_err(socket_error)?;
    read_answer(socket, |socket, _| Ok(Box::new(ShmPipe::initiator(socket, &memory).map_err(socket_error)?)))
        .await
}

/// The port's server has already read the magic.
pub async fn greet_tcp(socket: Socket, rdma: Option<&Rdma>) -> Result<Caller> {
    let mut hello: Hello = read_after_magic(&socket).await?;
    let tcp = TcpPipe::new(socket).map_err(socket_error)?;
    let unusable =
        |why: &Error| log::warn!("{}", why.context(format_args!("{} gets TCP, not RDMA", hello.name)));
    let taken_up = hello
        .ring
        .take()
        .zip(rdma)
        .and_then(|(far, rdma)| rdma.take_up_ring(&far).inspect_err(unusable).ok());
    let Some((rings, ours)) = taken_up else { return Caller::new(tcp, hello) };
    Ok(Caller { ring: Some(ours), ..Caller::new(RdmaPipe::new(rings, tcp), hello)? })
}

pub async fn greet_shm(socket: Socket) -> Result<Caller> {
    read_magic(&socket).await?;
    let hello = read_after_magic(&socket).await?;
    let passed =
        when_ready(&socket, || sys::receive_passed(socket.as_raw_fd())).await.map_err(socket_error)?;
    let memory = passed.ok_or_else(|| error!(Protocol, "it passed no shared memory"))?;
    Caller::new(ShmPipe::target(socket, &memory).map_err(socket_error)?, hello)
}

impl Caller {
    fn new(pipe: impl Pipe + 'static, hello: Hello) -> Result<Self> {
        let caller = Self { pipe: Box::new(pipe), hello, ring: None };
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
    pub fn answer(&self, answer: &Answer) -> Result<()> {
        let bytes = encode_greeting(answer);
        let sent = sys::send(self.pipe.fd(), &bytes, None).map_err(socket_error)?;
        if sent == bytes.len() { Ok(()) } else { Err(error!(PeerLost, "it did not take its answer")) }
    }

    pub fn refuse<T>(&self, reason: &str) -> Result<T> {
        self.answer(&Answer::Refusal { reason: reason.to_owned() })?;
        Err(error!(Refused, "{reason}"))
    }
}
