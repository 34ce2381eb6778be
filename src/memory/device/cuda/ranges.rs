//! Checks both ends of a list of moves, with one look-up for each allocation.
//!
//! The driver has the CPU touch an address that it does not know, and a bad address in a kernel ends CUDA for
//! the whole process. Nothing is kept between calls, because a program may free memory that is still registered.

use std::ffi::{c_int, c_uint};
use std::ops::Range;

use super::calls::{self, CALLS};
use crate::base::error::{Result, error};
use crate::memory::device::cuda_api::driver::{Driver, Handle, MEMORY_TYPE_DEVICE, POINTER_MEMORY_TYPE};
use crate::memory::device::{Direction, Move};

const POINTER_CONTEXT: c_int = 1;
const POINTER_DEVICE_POINTER: c_int = 3;
const POINTER_RANGE_START: c_int = 11;
const POINTER_RANGE_SIZE: c_int = 12;
const POINTER_ACCESS_FLAGS: c_int = 16;
const MEMORY_TYPE_HOST: c_uint = 1;
const ACCESS_READ: c_uint = 1;
const ACCESS_READ_WRITE: c_uint = 3;

/// What the driver says of an address.
#[derive(Default)]
struct Pointer {
    kind: c_uint,
    /// 0 for memory from `cuMemMap` or a pool.
    context: Handle,
    /// For memory from `cuMemMap` this is the whole reservation, mapped or not.
    start: u64,
    bytes: usize,
}

impl Pointer {
    fn look_up(driver: &Driver, address: u64) -> Result<Self> {
        let mut found = Self::default();
        let names = [POINTER_MEMORY_TYPE, POINTER_CONTEXT, POINTER_RANGE_START, POINTER_RANGE_SIZE];
        let Self { kind, context, start, bytes } = &mut found;
        let places = [
            (&raw mut *kind).cast(),
            (&raw mut *context).cast(),
            (&raw mut *start).cast(),
            (&raw mut *bytes).cast(),
        ];
        // SAFETY: each place has its attribute's type, and the address is only looked up.
        let code = unsafe { (driver.cuPointerGetAttributes)(4, names.as_ptr(), places.as_ptr(), address) };
        driver.check("cuPointerGetAttributes", code).map(|()| found)
    }

    fn pinned_range(&self) -> Option<Range<u64>> {
        (self.kind == MEMORY_TYPE_HOST && self.context != 0)
            .then(|| self.start..self.start + self.bytes as u64)
    }
}

/// Whether the range lies in one piece of host memory that the driver has pinned.
pub fn is_pinned(driver: &Driver, start: u64, length: u64) -> bool {
    let range = Pointer::look_up(driver, start).ok().and_then(|pointer| pointer.pinned_range());
    range.is_some_and(|range| range.contains(&start) && length <= range.end - start)
}

/// An allocation, or one mapping of a reservation.
#[derive(Clone, Copy, Default)]
struct Span {
    start: u64,
    end: u64,
    /// What a kernel of our context may do there.
    access: c_uint,
    /// From the program's address to the kernel's.
    shift: u64,
}

/// The sources of a list, or its destinations.
struct Side<'a> {
    driver: &'a Driver,
    context: Handle,
    is_host: bool,
    needs: c_uint,
    /// By their start.
    spans: Vec<Span>,
    last: Span,
}

impl Side<'_> {
    /// The address at which a kernel reaches the range, if it does.
    #[inline]
    fn check(&mut self, address: u64, bytes: usize) -> Result<Option<u64>> {
        let end = address.checked_add(bytes as u64).ok_or_else(|| error!(Invalid, "a range wraps around"))?;
        let (mut covered, mut shift, mut is_reached) = (address, None, true);
        while covered < end {
            if !(self.last.start..self.last.end).contains(&covered) {
                self.last = self.find(covered..end)?.ok_or_else(|| match covered - address {
                    0 => error!(Device, "{address:#x} is not device memory; was it freed while it was registered?"),
                    room => error!(
                        Device,
                        "the device memory at {address:#x} ends after {room} of {bytes} bytes; check the length"
                    ),
                })?;
            }
            let Span { end, access, shift: own, .. } = self.last;
            is_reached &= access & self.needs == self.needs && *shift.get_or_insert(own) == own;
            covered = end;
        }
        Ok(shift.filter(|_| is_reached).map(|shift| address.wrapping_add(shift)))
    }

    fn find(&mut self, range: Range<u64>) -> Result<Option<Span>> {
        let place = self.spans.partition_point(|span| span.start <= range.start);
        if let Some(span) = self.spans[..place].last().filter(|span| range.start < span.end) {
            return Ok(Some(*span));
        }
        let pointer = Pointer::look_up(self.driver, range.start)?;
        if !self.is_host && pointer.kind != MEMORY_TYPE_DEVICE {
            return Ok(None);
        }
        let Some(span) = self.measure(&pointer, range.start) else {
            // The driver's copy then judges the rest.
            return Ok(Some(Span { start: range.start, end: range.end, ..Span::default() }));
        };
        self.spans.insert(place, span);
        Ok(Some(span))
    }

    fn measure(&self, pointer: &Pointer, address: u64) -> Option<Span> {
        let calls = CALLS.get()?;
        let (mut start, mut bytes, mut mapped, mut access) = (0, 0, address, 0 as c_uint);
        // SAFETY: each place has its attribute's type, and the address is only looked up.
        let (range, is_reached) = unsafe {
            let (range, is_ours) = if self.is_host {
                (pointer.pinned_range()?, mapped_address(self.driver, address).map(|at| mapped = at).is_ok())
            } else if (calls.cuMemGetAddressRange_v2)(&mut start, &mut bytes, address) == 0 {
                // The access flags speak of the device, whose other contexts have address spaces of their own.
                (start..start + bytes as u64, [0, self.context].contains(&pointer.context))
            } else {
                return None;
            };
            let flags = (&raw mut access).cast();
            (range, is_ours && (calls.cuPointerGetAttribute)(flags, POINTER_ACCESS_FLAGS, address) == 0)
        };
        range.contains(&address).then_some(Span {
            start: range.start,
            end: range.end,
            access: if is_reached { access } else { 0 },
            shift: mapped.wrapping_sub(address),
        })
    }
}

/// What is known of a list's ends.
#[derive(Clone)]
pub enum Ends {
    /// One side is valid host memory.
    AcrossBus(Direction),
    /// Both are to be GPU memory. Weir itself has mapped this range for the GPU.
    OnGpus(Range<u64>),
}

/// Fails unless every end that is to be GPU memory is. Gives the list as a kernel addresses it, if that is wanted
/// and a kernel reaches all of it. `context` is current.
pub fn check(
    driver: &Driver,
    context: Handle,
    moves: &[Move],
    ends: &Ends,
    is_for_kernel: bool,
) -> Result<Option<Vec<Move>>> {
    let side = |needs, host_of| {
        let (is_host, spans) = match ends {
            Ends::AcrossBus(direction) => (*direction == host_of, Vec::new()),
            Ends::OnGpus(Range { start, end }) => {
                let own = Span { start: *start, end: *end, access: ACCESS_READ_WRITE, shift: 0 };
                (false, Vec::from_iter((start < end).then_some(own)))
            }
        };
        Side { driver, context, is_host, needs, spans, last: Span::default() }
    };
    let mut sides = [side(ACCESS_READ_WRITE, Direction::FromDevice), side(ACCESS_READ, Direction::ToDevice)];
    let mut mapped = is_for_kernel.then(|| Vec::with_capacity(moves.len()));
    for &Move { to, from, bytes } in moves {
        let check = |side: &mut Side<'_>, address| match mapped {
            None if side.is_host => Ok(None),
            _ => side.check(address, bytes),
        };
        match (check(&mut sides[0], to)?, check(&mut sides[1], from)?, &mut mapped) {
            (Some(to), Some(from), Some(mapped)) => mapped.push(Move { to, from, bytes }),
            _ => mapped = None,
        }
    }
    Ok(mapped)
}

/// The address at which kernels of the current context reach pinned host memory.
pub fn mapped_address(driver: &Driver, address: u64) -> Result<u64> {
    let (calls, mut mapped) = (calls::required()?, 0u64);
    // SAFETY: the place has the attribute's type, and the address is only looked up.
    let code =
        unsafe { (calls.cuPointerGetAttribute)((&raw mut mapped).cast(), POINTER_DEVICE_POINTER, address) };
    driver.check("cuPointerGetAttribute", code).map(|()| mapped)
}
