//! Long lists that batches are done with, kept for the next ones.
//!
//! The allocator would give their pages back to the kernel, and faulting them in again costs more than filling them.

use std::sync::Mutex;

use super::allocation;
use super::error::Result;
use super::sync::lock;
use super::sys::PerProcess;

/// glibc keeps shorter ones itself.
const LIST_MIN_BYTES: usize = 128 << 10;
/// Of one kind of list, in the whole process.
const KEPT_MAX_ITEMS: usize = 1 << 18;

pub struct Spares<T>(PerProcess<Mutex<Vec<Vec<T>>>>);

impl<T: Send> Spares<T> {
    pub const fn new() -> Self {
        Self(PerProcess::new(Mutex::default))
    }

    fn is_long(count: usize) -> bool {
        (LIST_MIN_BYTES / size_of::<T>()..=KEPT_MAX_ITEMS).contains(&count)
    }

    /// An empty list with room for `count` items, and at most for twice as many.
    #[inline]
    pub fn take(&self, count: usize) -> Result<Vec<T>> {
        if Self::is_long(count) {
            let lists = &mut *lock(&self.0);
            if let Some(place) = lists.iter().rposition(|list| (count..=2 * count).contains(&list.capacity()))
            {
                return Ok(lists.remove(place));
            }
        }
        let list = allocation::with_capacity(count)?;
        if count >= LIST_MIN_BYTES / size_of::<T>() {
            // For its batch's bursts.
            allocation::check_headroom(allocation::HEADROOM_BYTES)?;
        }
        Ok(list)
    }

    /// Takes the room out of `list`, if that is worth keeping. The oldest lists make way for it.
    #[inline]
    pub fn keep(&self, list: &mut Vec<T>) {
        if Self::is_long(list.capacity()) {
            list.clear();
            let lists = &mut *lock(&self.0);
            lists.push(std::mem::take(list));
            while lists.iter().map(Vec::capacity).sum::<usize>() > KEPT_MAX_ITEMS {
                lists.remove(0);
            }
        }
    }

    pub fn clear(&self) {
        *lock(&self.0) = Vec::new();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_is_used_again_only_for_about_its_length_and_few_are_kept() {
        let (spares, count) = (Spares::<u64>::new(), KEPT_MAX_ITEMS / 3);
        let mut lists = [(); 4].map(|()| vec![7; count]);
        let newest = lists[3].as_ptr();
        lists.iter_mut().for_each(|list| spares.keep(list));
        assert_eq!(
            [count + 1, count / 3].map(|count| spares.take(count).unwrap().capacity()),
            [count + 1, count / 3]
        );
        assert_eq!(lock(&spares.0).len(), 3);
        let again = spares.take(count - 1).unwrap();
        assert_eq!((again.as_ptr(), again.len()), (newest, 0));
    }
}
