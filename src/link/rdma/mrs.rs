//! Registering a region on NICs, in as many parts as their limit on one memory region (MR) makes necessary.

use std::sync::Arc;
use std::sync::mpsc::channel;

use super::nic::{MemoryRegion, Nic};
use crate::base::error::{Result, error};
use crate::base::sys::{page_bytes, spawn_thread};
use crate::memory::{DmaBuf, Exposure, Keys, Region};

/// Each is an entry in the metadata.
const PARTS_MAX: u64 = 4096;

/// A region's MRs on one NIC.
pub struct Mrs {
    pub nic_name: Arc<str>,
    /// The size of the largest.
    pub part_bytes: u64,
    pub parts: Vec<Box<dyn MemoryRegion>>,
}

/// What a NIC is asked to register.
#[derive(Clone)]
pub struct Offer {
    pub region: Arc<Region>,
    pub part_bytes: u64,
    /// `None` for host memory.
    exposure: Option<Arc<Exposure>>,
    prefers_peermem: bool,
}

/// The most that one memory region (MR) may hold. The same on all NICs, because an entry in the metadata has a key for each.
pub fn part_bytes<'a>(nics: impl Iterator<Item = &'a Arc<dyn Nic>>, bound_bytes: u64) -> u64 {
    let least = nics.map(|nic| nic.info().region_max_bytes).fold(bound_bytes, u64::min);
    let page = page_bytes() as u64;
    (least - least % page).max(page)
}

impl Mrs {
    pub fn keys(&self) -> impl Iterator<Item = Keys> {
        self.parts.iter().map(|mr| Keys { local: mr.local_key(), remote: mr.remote_key() })
    }
}

impl Offer {
    /// `None` for device memory whose runtime lets no NIC in.
    pub fn new(region: &Arc<Region>, part_bytes: u64, prefers_peermem: bool) -> Result<Option<Self>> {
        let spec = &region.spec;
        if spec.length.div_ceil(part_bytes) > PARTS_MAX {
            return Err(error!(
                Limit,
                "a region has at most {PARTS_MAX} parts of {part_bytes} bytes, which is the NICs' limit or \
                 MC_MAX_MR_SIZE; register less at once"
            ));
        }
        let exposure = spec.device.as_ref().and_then(|device| device.expose(spec.start, spec.length));
        let is_open = exposure.is_some() == spec.device.is_some();
        let (region, exposure) = (region.clone(), exposure.map(Arc::new));
        Ok(is_open.then_some(Self { region, part_bytes, exposure, prefers_peermem }))
    }

    /// Registers all of it or none.
    ///
    /// # Safety
    /// The region's range is lent from now until the MRs have gone.
    pub unsafe fn make_to(&self, nic: &dyn Nic) -> Result<Mrs> {
        let length = self.region.spec.length;
        let offsets = (0..length.div_ceil(self.part_bytes)).map(|part| part * self.part_bytes);
        // SAFETY: the caller's contract.
        let parts = offsets.map(|offset| unsafe { self.pin(nic, offset) }).collect::<Result<_>>()?;
        Ok(Mrs { nic_name: nic.info().name.as_str().into(), part_bytes: self.part_bytes.min(length), parts })
    }

    /// As `make_to`, with a thread for each NIC but the first, or this one where none can be had.
    ///
    /// # Safety
    /// As for `make_to`.
    pub unsafe fn make_at_once(&self, nics: &[&Arc<dyn Nic>]) -> Vec<Result<Mrs>> {
        let mut threads = vec![None];
        for &nic in nics.iter().skip(1) {
            let (offer, nic, (send, receive)) = (self.clone(), nic.clone(), channel());
            // SAFETY: the caller's contract, and the thread is joined below.
            let pin = move || _ = send.send(unsafe { offer.make_to(&*nic) });
            threads.push(spawn_thread("weir-pin", pin).ok().map(|thread| (thread, receive)));
        }
        let results = threads.into_iter().zip(nics).map(|(thread, &nic)| {
            let made = thread.and_then(|(thread, receive)| thread.join().ok().and(receive.recv().ok()));
            // SAFETY: the caller's contract.
            made.unwrap_or_else(|| unsafe { self.make_to(&**nic) })
        });
        results.collect()
    }

    /// # Safety
    /// As for `make_to`.
    unsafe fn pin(&self, nic: &dyn Nic, offset: u64) -> Result<Box<dyn MemoryRegion>> {
        let spec = &self.region.spec;
        let (start, length) = (spec.start + offset, self.part_bytes.min(spec.length - offset));
        // SAFETY: the caller's contract.
        let by_address = || unsafe { nic.pin(start, length, spec.remote_accessible) };
        let Some(whole) = self.exposure.as_ref().and_then(|exposure| exposure.dmabuf.as_ref()) else {
            return by_address();
        };
        let as_dmabuf = || {
            let fd = whole.fd.try_clone().map_err(|why| error!(Device, "cannot share its dmabuf: {why}"))?;
            let dmabuf = DmaBuf { fd, offset: whole.offset + offset };
            // SAFETY: the caller's contract.
            unsafe { nic.pin_dmabuf(&dmabuf, start, length, spec.remote_accessible) }
        };
        let mut ways: [(&str, &dyn Fn() -> _); 2] =
            [("by address", &by_address), ("as a dmabuf", &as_dmabuf)];
        ways.rotate_left(usize::from(!self.prefers_peermem));
        let [(first, try_first), (second, try_second)] = ways;
        try_first().or_else(|earlier| {
            try_second().map_err(|why| why.context(format_args!("{first}: {earlier}; {second}")))
        })
    }
}
