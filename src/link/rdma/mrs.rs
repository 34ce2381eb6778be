//! Registering a region on every NIC, in as many parts as the NICs' limit on one memory region (MR) makes necessary.

use std::sync::Arc;

use super::nic::{MemoryRegion, Nic};
use crate::base::error::{Result, error};
use crate::base::sys::page_bytes;
use crate::memory::{DmaBuf, Exposure, KeyTable, Keys, Lease};

/// Each is an entry in the metadata.
const PARTS_MAX: u64 = 4096;

/// Part by part, one for each NIC.
pub type Mrs = Vec<Box<dyn MemoryRegion>>;

/// The most that one memory region (MR) may hold. The same on all NICs, because an entry in the metadata has a key for each.
pub fn part_bytes(nics: &[Arc<dyn Nic>], bound_bytes: u64) -> u64 {
    let least = nics.iter().map(|nic| nic.info().region_max_bytes).fold(bound_bytes, u64::min);
    let page = page_bytes() as u64;
    (least - least % page).max(page)
}

/// Registers all of it or none.
pub fn register_all(
    nics: &[Arc<dyn Nic>],
    part_bytes: u64,
    lease: &Lease,
    exposure: Option<&Exposure>,
) -> Result<Mrs> {
    let spec = &lease.region().spec;
    let parts = spec.length.div_ceil(part_bytes);
    if parts > PARTS_MAX {
        return Err(error!(
            Limit,
            "a region has at most {PARTS_MAX} parts of {part_bytes} bytes, which is the NICs' limit or \
             MC_MAX_MR_SIZE; register less at once"
        ));
    }
    let mut mrs = Mrs::new();
    for offset in (0..parts).map(|part| part * part_bytes) {
        let (start, length) = (spec.start + offset, part_bytes.min(spec.length - offset));
        let dmabuf = exposure.and_then(|exposure| exposure.dmabuf.as_ref()).map(|whole| {
            let fd = whole.fd.try_clone().map_err(|why| error!(Device, "cannot share its dmabuf: {why}"))?;
            Ok(DmaBuf { fd, offset: whole.offset + offset })
        });
        let dmabuf = dmabuf.transpose()?;
        for nic in nics {
            // SAFETY: the region is open, and its range is lent until it has no MR.
            mrs.push(unsafe {
                let by_address = || nic.pin(start, length, spec.remote_accessible);
                match &dmabuf {
                    Some(dmabuf) => {
                        nic.pin_dmabuf(dmabuf, start, length, spec.remote_accessible).or_else(|first| {
                            by_address()
                                .map_err(|why| why.context(format_args!("as a dmabuf: {first}; by address")))
                        })
                    }
                    None => by_address(),
                }
            }?);
        }
    }
    Ok(mrs)
}

pub fn keys_of(mrs: &Mrs, nics: usize, part_bytes: u64) -> KeyTable {
    let keys = mrs.iter().map(|mr| Keys { local: mr.local_key(), remote: mr.remote_key() }).collect();
    KeyTable { part_bytes, nics, keys }
}
