//! The target's check of a remote range, made before any memory is touched.

use crate::memory::{Binder, Bindings, Chunk};
use crate::wire::stream::{Entry, Verdict};

/// Adds the entry's slice to `chunk`, if its whole range is open to peers and no newer than `horizon`.
pub fn admit(
    binder: &Binder<'_>,
    bindings: &mut Bindings,
    chunk: &mut Chunk,
    place: usize,
    entry: Entry,
    horizon: u64,
) -> Verdict {
    let Ok(binding) = binder.bind(bindings, entry.address, entry.length) else {
        return Verdict::NotRegistered;
    };
    for region in bindings.under(binding, entry.address, entry.length) {
        if !region.spec.remote_accessible {
            return Verdict::NotAccessible;
        } else if region.generation > horizon {
            return Verdict::Unregistered;
        }
    }
    let added = chunk.add(place, bindings, binding, entry.address + entry.offset, entry.bytes);
    if added { Verdict::Done } else { Verdict::Unregistered }
}
