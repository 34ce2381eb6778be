//! Memory on the host or a GPU, and the words through which it is filled and checked.

use std::ffi::{CStr, c_void};
use std::ops::Range;
use std::ptr::{null_mut, with_exposed_provenance, with_exposed_provenance_mut};
use std::str::FromStr;
use std::sync::atomic::AtomicU64;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::tool::cuda::Gpu;
use crate::tool::failure::{Result, failure};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Location {
    #[default]
    Host,
    Cuda(u16),
}

impl Location {
    pub fn open(self) -> Result<Option<Gpu>> {
        match self {
            Self::Host => Ok(None),
            Self::Cuda(ordinal) => Gpu::open(ordinal).map(Some).map_err(|why| why.context(self)),
        }
    }
}

impl FromStr for Location {
    type Err = &'static str;

    fn from_str(text: &str) -> std::result::Result<Self, Self::Err> {
        match text {
            "host" => Some(Self::Host),
            "cuda" => Some(Self::Cuda(0)),
            _ => text.strip_prefix("cuda:").and_then(|ordinal| ordinal.parse().ok()).map(Self::Cuda),
        }
        .ok_or("use host, cuda or cuda:N")
    }
}

impl fmt::Display for Location {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Host => formatter.write_str("host"),
            Self::Cuda(ordinal) => write!(formatter, "cuda:{ordinal}"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Toward {
    Gpu,
    Host,
}

pub struct Allocation {
    /// Zeroed pages: the memory itself, or the mirror of a GPU's.
    host: usize,
    bytes: usize,
    device: Option<(Gpu, usize)>,
}

impl Allocation {
    pub fn new(bytes: usize, gpu: Option<&Gpu>) -> Result<Self> {
        let (rights, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: a new anonymous mapping overlaps nothing.
        let start = unsafe { libc::mmap(null_mut(), bytes, rights, flags, -1, 0) };
        if start == libc::MAP_FAILED {
            let why = io::Error::last_os_error();
            return Err(failure!(Failed, "cannot map memory: {why}; ask for less, or raise `ulimit -v`"));
        }
        let mut allocation = Self { host: start.expose_provenance(), bytes, device: None };
        if let Some(gpu) = gpu {
            allocation.device = Some((gpu.clone(), gpu.allocate(bytes)?));
        }
        Ok(allocation)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn address(&self) -> usize {
        self.device.as_ref().map_or(self.host, |&(_, address)| address)
    }

    pub fn pointer(&self) -> *mut c_void {
        with_exposed_provenance_mut(self.address())
    }

    /// What to tell Weir when registering it.
    pub fn location(&self) -> &'static CStr {
        if self.device.is_some() { c"*" } else { c"cpu:0" }
    }

    /// Atomic, because a peer may write them at any time. On a GPU they count only through `mirror`.
    pub fn words(&self) -> &[AtomicU64] {
        // SAFETY: the mapping is initialised and page-aligned, and lasts as long as `self`.
        unsafe {
            std::slice::from_raw_parts(with_exposed_provenance(self.host), self.bytes / size_of::<u64>())
        }
    }

    /// Copies a range of the words to the GPU, or back. Host memory needs neither.
    pub fn mirror(&self, range: &Range<usize>, toward: Toward) -> Result<()> {
        assert!(range.start <= range.end && range.end <= self.bytes);
        let Some((gpu, address)) = &self.device else { return Ok(()) };
        let (to, from) = match toward {
            Toward::Gpu => (*address, self.host),
            Toward::Host => (self.host, *address),
        };
        // SAFETY: the range lies in both allocations, and atomics may be written through a shared reference.
        unsafe { gpu.copy(to + range.start, from + range.start, range.len()) }
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: both are ours, and whoever lent them to Weir has taken them back.
        unsafe {
            if let Some((gpu, address)) = &self.device {
                gpu.free(*address);
            }
            libc::munmap(with_exposed_provenance_mut(self.host), self.bytes);
        }
    }
}
