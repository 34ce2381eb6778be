//! Copies that a GPU makes without staging: within its memory, or between that and pinned host memory.

use std::sync::Arc;
use std::task::Poll;

use super::copies::Piece;
use crate::base::error::Result;
use crate::flow::{Burst, Slice};
use crate::link::job::Job;
use crate::memory::{Binder, Bindings, DeviceCopy, DirectCopy, Direction, Leases, Move, StagingHandle, Work};

/// Those of one burst, which are all of one kind and on one GPU.
#[derive(Default)]
pub struct Direct {
    work: Option<(Direction, Work)>,
    remote: Bindings,
    leases: Leases,
}

/// A burst that the copier has.
pub struct Ordered {
    // First, so that it has ended before the leases go.
    copy: Result<DirectCopy>,
    leases: Leases,
    pub burst: Burst,
}

impl Direct {
    /// Adds the slice, unless it is of another kind or may have to be refused.
    #[must_use]
    pub fn add(&mut self, binder: &Binder<'_>, job: &Job, slice: Slice) -> bool {
        let Some((Piece { from, to, bytes }, [Some(source), Some(target)])) =
            Piece::plain(binder, &mut self.remote, job, slice)
        else {
            return false;
        };
        // A GPU's own copies go to the copier of the first direction.
        let (device, direction, is_within) = match (&source.spec.device, &target.spec.device) {
            (Some(one), Some(other)) if Arc::ptr_eq(one, other) => (one, Direction::FromDevice, true),
            (Some(device), None) if target.spec.is_pinned => (device, Direction::FromDevice, false),
            (None, Some(device)) if source.spec.is_pinned => (device, Direction::ToDevice, false),
            _ => return false,
        };
        let fits = self.work.as_ref().map_or_else(
            || device.has_kernel(),
            |(first, work)| {
                *first == direction
                    && is_within == matches!(work, Work::Within(..))
                    && Arc::ptr_eq(work.device(), device)
            },
        );
        if !fits || ![source, target].iter().all(|region| self.leases.hold(region).is_some()) {
            return false;
        }
        let empty = || match is_within {
            true => Work::Within(device.clone(), Vec::new()),
            false => Work::Across(device.clone(), Vec::new()),
        };
        match self.work.get_or_insert_with(|| (direction, empty())) {
            (_, Work::Within(_, moves)) => moves.push(Move { to, from, bytes }),
            (Direction::FromDevice, Work::Across(_, list)) => {
                list.push(DeviceCopy { device: from, host: to, bytes })
            }
            (Direction::ToDevice, Work::Across(_, list)) => {
                list.push(DeviceCopy { device: to, host: from, bytes })
            }
            (_, Work::Ring(..)) => unreachable!("a local copy takes no ring"),
        }
        true
    }

    /// `burst` has the slices that were added, and at least one.
    pub fn order(self, burst: Burst, staging_handle: &StagingHandle) -> Ordered {
        let (direction, work) = self.work.expect("a burst has a slice");
        // SAFETY: both ends of each slice allow the copy and do not overlap, and their leases outlive it.
        let copy = unsafe { DirectCopy::order(staging_handle, direction, work) };
        Ordered { copy, leases: self.leases, burst }
    }
}

impl Ordered {
    /// It is ready once.
    pub fn poll(&mut self) -> Poll<Result<()>> {
        self.copy.as_mut().map_or_else(|why| Poll::Ready(Err(why.clone())), DirectCopy::poll)
    }

    pub fn uses_closed_region(&self) -> bool {
        self.leases.any_closed()
    }

    /// Lets go of all user memory. Gives the copy's result, if it had begun and was not yet polled.
    pub fn end(mut self) -> (Burst, Option<Result<()>>) {
        let result = self.copy.as_mut().map_or_else(|why| Some(Err(why.clone())), DirectCopy::recall);
        (self.burst, result)
    }
}
