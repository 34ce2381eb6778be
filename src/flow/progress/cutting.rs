//! Cutting a job's next slices into a burst.

use super::{Progress, State, Tracked};
use crate::base::error::Error;
use crate::flow::obstacle::Obstacle;
use crate::flow::{Burst, Cut, Job, Slice};

impl<J: Job> Tracked<J> {
    /// The next slice of a live descriptor, cut to `bytes_max`.
    #[inline(always)]
    fn peek<const IS_CHECK: bool>(&mut self, bytes_max: u32) -> Option<Slice> {
        let is_live = |index: u32| self.descriptors[index as usize].state == State::Live;
        if IS_CHECK {
            let length = |index| if is_live(index) { self.job.bytes(index) } else { 0 };
            return self.checks.as_mut()?.peek(bytes_max, length);
        }
        while let Some(&slice) = self.replay.front() {
            if is_live(slice.descriptor) {
                return Some(Slice { bytes: slice.bytes.min(bytes_max), ..slice });
            }
            self.replay.pop_front();
        }
        while (self.cursor.0 as usize) < self.descriptors.len() {
            let (descriptor, offset) = self.cursor;
            let left = self.job.bytes(descriptor) - offset;
            if left > 0 && is_live(descriptor) {
                return Some(Slice { descriptor, offset, bytes: left.min(bytes_max.into()) as u32 });
            }
            self.cursor = (descriptor + 1, 0);
        }
        None
    }

    /// Moves past the first `bytes` of what `peek` gave.
    #[inline]
    fn consume<const IS_CHECK: bool>(&mut self, bytes: u32) {
        let (replay, offset) = match &mut self.checks {
            Some(checks) if IS_CHECK => (&mut checks.replay, &mut checks.offset),
            _ => (&mut self.replay, &mut self.cursor.1),
        };
        match replay.front_mut() {
            Some(slice) if slice.bytes == bytes => drop(replay.pop_front()),
            Some(slice) => {
                (slice.offset, slice.bytes) = (slice.offset + u64::from(bytes), slice.bytes - bytes)
            }
            None => *offset += u64::from(bytes),
        }
    }

    /// Fills `burst`, and gives whether the link asked to hold the job.
    pub(in crate::flow) fn cut<const IS_CHECK: bool>(
        &mut self,
        burst: &mut Burst,
        slices_max: u32,
        bytes_max: u32,
        mut link: impl FnMut(&J, Slice) -> Cut,
    ) -> bool {
        let mut held = false;
        burst.slices.reserve(self.unended.min(slices_max as usize));
        // Refusals count as offers, so that a turn is bounded even if every descriptor is bad.
        let mut offers_left = slices_max;
        while let Some(offer) = self.peek::<IS_CHECK>(bytes_max - burst.bytes as u32) {
            if offers_left == 0 || offer.bytes == 0 {
                break;
            }
            offers_left -= 1;
            match link(&self.job, offer) {
                Cut::Take(bytes) => {
                    assert!((1..=offer.bytes).contains(&bytes), "a link takes a part of what it is offered");
                    self.consume::<IS_CHECK>(bytes);
                    self.descriptors[offer.descriptor as usize].slices_out += 1;
                    burst.slices.push(Slice { bytes, ..offer });
                    burst.bytes += u64::from(bytes);
                }
                Cut::Refuse(why) => self.settle_failure(offer.descriptor, Some(why)),
                Cut::Full => break,
                hold @ (Cut::Hold | Cut::Deferred | Cut::TooLate) => {
                    self.held_for = match hold {
                        Cut::Hold => Obstacle::Held,
                        Cut::Deferred => Obstacle::TargetStream,
                        _ => Obstacle::TooLate,
                    };
                    held = true;
                    break;
                }
            }
        }
        self.count_out(burst);
        held
    }

    /// Whether its next slices are whole descriptors, of which a burst of `bytes` has room for several.
    pub fn has_whole_next(&self, bytes: u32) -> bool {
        let is_small = |progress: &Progress| {
            progress.state == State::Live && progress.bytes_left <= u64::from(bytes / 4)
        };
        let next = self.descriptors.get(self.cursor.0 as usize..).and_then(|rest| rest.first_chunk::<2>());
        self.replay.is_empty() && self.cursor.1 == 0 && next.is_some_and(|next| next.iter().all(is_small))
    }

    /// Fills `burst` for `Flow::cut_whole`.
    pub(in crate::flow) fn cut_whole(
        &mut self,
        burst: &mut Burst,
        slices_max: u32,
        bytes_max: u32,
        link: impl FnOnce(&J, &[Slice]) -> Result<usize, Error>,
    ) {
        assert!(self.has_whole_next(bytes_max), "the link has asked");
        let (first, mut room) = (self.cursor.0, u64::from(bytes_max));
        let rest = &mut self.descriptors[first as usize..];
        let fits = |progress: &&Progress| {
            progress.state == State::Live
                && room.checked_sub(progress.bytes_left).map(|left| room = left).is_some()
        };
        let count = rest.iter().take(slices_max as usize).take_while(fits).count();
        let whole = |(progress, descriptor): (&Progress, u32)| Slice {
            descriptor,
            offset: 0,
            bytes: progress.bytes_left as u32,
        };
        burst.slices.extend(rest[..count].iter().zip(first..u32::MAX).map(whole));
        let taken = link(&self.job, &burst.slices);
        burst.slices.truncate(*taken.as_ref().unwrap_or(&0));
        for progress in &mut rest[..burst.slices.len()] {
            progress.slices_out += 1;
            burst.bytes += progress.bytes_left;
        }
        self.cursor.0 += burst.slices.len() as u32;
        taken.map_or_else(|why| self.settle_failure(first, Some(why)), drop);
        self.count_out(burst);
    }

    fn count_out(&mut self, burst: &Burst) {
        self.bursts += usize::from(!burst.slices.is_empty());
        self.slices_out += burst.slices.len() as u64;
        if !burst.is_check {
            self.meters().for_each(|meter| meter.take_credits(burst.slices.len() as u64, burst.bytes));
        }
    }
}
