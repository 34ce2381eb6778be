//! Cutting a job into pieces, and ending a descriptor that was cut once all its pieces have ended.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::definition::{Descriptor, Job, Routing, SPARE_DESCRIPTORS};
use super::outcomes::{HoldId, Outcomes};
use crate::base::allocation;
use crate::base::error::{Error, Result};
use crate::base::sync::lock;
use crate::flow::{Count, Tracked};
use crate::memory::Bindings;

/// What the dealer knows about a job's memory.
pub trait Sorting {
    /// Which paths suit the descriptor from `offset` on, as a small number.
    fn class_of(&mut self, job: &Job, descriptor: &Descriptor, offset: u64) -> usize;
    /// Whether the target is known to take the whole range. If not, it must be refused whole.
    fn may_cut(&self, descriptor: &Descriptor) -> bool;

    /// Whether all descriptors have one class, and none may be cut.
    fn is_uniform(&self) -> bool {
        false
    }
}

/// Stands between the pieces and the batch.
struct Joiner {
    outcomes: Arc<dyn Outcomes>,
    pieces: Mutex<Cuts>,
}

/// By task: how many pieces have yet to end, and the first failure.
type Cuts = BTreeMap<u32, (u32, Option<Error>)>;

impl Joiner {
    /// The failure counts now, on the NIC that had it. The lock keeps the last piece from ending first.
    fn doom(&self, pieces: &mut Cuts, task: u32, why: &Error, count: Count) {
        match pieces.get_mut(&task) {
            Some((_, Some(_))) => return,
            Some((_, first)) => *first = Some(why.clone()),
            None => {}
        }
        self.outcomes.count_doomed(task, why, count);
    }
}

impl Outcomes for Joiner {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        self.count_and_end(tasks, failure, &|_, _| ());
    }

    fn has_notice(&self) -> bool {
        self.outcomes.has_notice()
    }

    fn hold(&self) -> HoldId {
        self.outcomes.hold()
    }

    fn release(&self, hold: HoldId) {
        self.outcomes.release(hold);
    }

    fn count_and_end(
        &self,
        tasks: &mut dyn ExactSizeIterator<Item = u32>,
        failure: Option<Error>,
        count: Count,
    ) {
        let (mut ended, mut failed) = (Vec::with_capacity(tasks.len()), Vec::new());
        let mut pieces = lock(&self.pieces);
        for task in tasks {
            match pieces.get_mut(&task) {
                None | Some((1, None)) => ended.push(task),
                Some((1, Some(why))) => failed.push((task, why.clone())),
                Some((left, _)) => {
                    *left -= 1;
                    failure.iter().for_each(|why| self.doom(&mut pieces, task, why, count));
                }
            }
        }
        drop(pieces);
        failed.into_iter().for_each(|(task, why)| self.outcomes.end(&mut [task].into_iter(), Some(why)));
        if !ended.is_empty() {
            self.outcomes.count_and_end(&mut ended.into_iter(), failure, count);
        }
    }

    fn count_doomed(&self, task: u32, why: &Error, count: Count) {
        self.doom(&mut lock(&self.pieces), task, why, count);
    }
}

struct Piece {
    job: Job,
    bytes: u64,
    has_cut: bool,
}

impl Piece {
    fn new(class: usize, whole: &Job, room: usize) -> Result<Self> {
        let job = Job {
            peer_name: whole.peer_name.clone(),
            peer_meters: whole.peer_meters.clone(),
            descriptors: SPARE_DESCRIPTORS.take(room)?,
            bindings: Bindings::default(),
            outcomes: whole.outcomes.clone(),
            routing: Routing {
                resets: whole.routing.resets,
                class,
                remote_binding: whole.remote_binding().clone().into(),
                moving: whole.routing.moving.clone(),
                is_stream_ordered: whole.routing.is_stream_ordered,
                ..Routing::default()
            },
            ..*whole
        };
        Ok(Self { job, bytes: 0, has_cut: false })
    }

    #[inline(always)]
    fn add(&mut self, whole: &Job, descriptor: &Descriptor, offset: u64, length: u64) -> Result<()> {
        let (local, remote) = (descriptor.local + offset, descriptor.remote + offset);
        let binding = self.job.bindings.adopt(&whole.bindings, descriptor.binding, local, length)?;
        self.bytes = self.bytes.saturating_add(length);
        self.has_cut |= length < descriptor.length;
        let task = descriptor.task;
        allocation::push(&mut self.job.descriptors, Descriptor { local, remote, length, binding, task })
    }

    /// After `add` of `last`: takes from `rest` what lies in the same region, until the piece has `piece_bytes`.
    fn add_alike(
        &mut self,
        whole: &Job,
        last: &Descriptor,
        rest: &mut &[Descriptor],
        piece_bytes: u64,
    ) -> Result<()> {
        let Some(region) = whole.bindings.plain(last.binding, last.local, last.length) else { return Ok(()) };
        let binding = self.job.descriptors.last().expect("it was just added").binding;
        let mut bytes = self.bytes;
        let fits = |next: &&Descriptor| {
            let fits =
                bytes < piece_bytes && next.binding == last.binding && region.holds(next.local, next.length);
            bytes += if fits { next.length } else { 0 };
            fits
        };
        let alike = rest.split_off(..rest.iter().take_while(fits).count()).unwrap_or_default();
        allocation::reserve(&mut self.job.descriptors, alike.len())?;
        self.job.descriptors.extend(alike.iter().map(|next| Descriptor { binding, ..*next }));
        self.bytes = bytes;
        Ok(())
    }
}

/// Gives pieces of about `piece_bytes`, each of one class. A job that has been touched, or whose pieces there is
/// no memory for, stays whole.
pub fn split(tracked: Tracked<Job>, piece_bytes: u64, sorting: &mut impl Sorting) -> Vec<Tracked<Job>> {
    match tracked.is_untouched().then(|| pieces_of(&tracked.job, piece_bytes, sorting)) {
        Some(Ok(pieces)) => tracked.give_way_to(pieces.into_iter().map(|piece| piece.job).collect()),
        _ => vec![tracked],
    }
}

fn pieces_of(whole: &Job, piece_bytes: u64, sorting: &mut impl Sorting) -> Result<Vec<Piece>> {
    // `open` has, by class, the place of the piece that is being filled.
    let (mut pieces, mut open, mut cuts) = (Vec::<Piece>::new(), Vec::new(), BTreeMap::new());
    let mut rest = &whole.descriptors[..];
    while let Some(descriptor) = rest.split_off_first() {
        let Descriptor { local, length, binding, task, .. } = *descriptor;
        // Unregistering ends a descriptor at once only if each of its pieces is in that region.
        let is_cut = length / 2 >= piece_bytes
            && whole.bindings.under(binding, local, length).count() <= 1
            && sorting.may_cut(descriptor);
        let count = if is_cut { length / piece_bytes } else { 1 };
        if is_cut {
            cuts.insert(task, (count as u32, None));
        }
        for number in 0..count {
            let offset = number * piece_bytes;
            let class = sorting.class_of(whole, descriptor, offset);
            if class >= open.len() {
                open.resize(class + 1, None);
            }
            let last: Option<usize> = open[class];
            let place = match last {
                Some(place) if pieces[place].bytes < piece_bytes => place,
                _ => {
                    let fitting = (piece_bytes / length).min(whole.descriptors.len() as u64) as usize + 1;
                    let room = last.map_or(fitting, |place| pieces[place].job.descriptors.len());
                    pieces.push(Piece::new(class, whole, room)?);
                    pieces.len() - 1
                }
            };
            open[class] = Some(place);
            pieces[place].add(
                whole,
                descriptor,
                offset,
                if number + 1 == count { length - offset } else { piece_bytes },
            )?;
            if sorting.is_uniform() {
                pieces[place].add_alike(whole, descriptor, &mut rest, piece_bytes)?;
            }
        }
    }
    let joiner = Arc::new(Joiner { outcomes: whole.outcomes.clone(), pieces: Mutex::new(cuts) });
    pieces.iter_mut().filter(|piece| piece.has_cut).for_each(|piece| piece.job.outcomes = joiner.clone());
    Ok(pieces)
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::base::error::error;

    /// Whether the task had failed, each time that it was ended.
    impl Outcomes for Mutex<Vec<bool>> {
        fn end(&self, _: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
            lock(self).push(failure.is_some());
        }

        fn hold(&self) -> HoldId {
            unreachable!()
        }

        fn release(&self, _: HoldId) {}
    }

    #[test]
    fn a_descriptor_that_was_cut_twice_counts_once_where_it_first_failed_or_else_ended() {
        let halve = |outcomes| Arc::new(Joiner { outcomes, pieces: Mutex::new([(0, (2, None))].into()) });
        for (halves, failing) in [[0, 0, 1, 1], [0, 1, 0, 1], [0, 1, 1, 0]]
            .into_iter()
            .flat_map(|halves| (0..16u32).map(move |failing| (halves, failing)))
        {
            let (batch, counted) = (Arc::new(Mutex::new(Vec::new())), RefCell::new(Vec::new()));
            let whole = halve(batch.clone());
            let joiners = [halve(whole.clone()), halve(whole)];
            for (piece, half) in (0..).zip(halves) {
                let failure = (failing >> piece & 1 == 1).then(|| error!(Device, "down"));
                let count =
                    |tasks, why: Option<&Error>| counted.borrow_mut().push((piece, tasks, why.is_some()));
                joiners[half].count_and_end(&mut [0].into_iter(), failure, &count);
            }
            assert_eq!(counted.take(), [(failing.trailing_zeros().min(3), 1, failing != 0)]);
            assert_eq!(*lock(&batch), [failing != 0]);
        }
    }
}
