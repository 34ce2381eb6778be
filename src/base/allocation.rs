//! Allocations whose size a caller or a peer sets. Where Rust would end the process, these give an error.

use super::error::{Error, Result, error};

/// What a long list or a full queue must leave for the small allocations that follow it.
pub const HEADROOM_BYTES: usize = 16 << 20;

#[cold]
pub fn out_of_memory() -> Error {
    error!(Limit, "the process is out of memory; ask for less at once, or raise `ulimit -v`")
}

pub fn with_capacity<T>(count: usize) -> Result<Vec<T>> {
    let mut list = Vec::new();
    list.try_reserve_exact(count).map_err(|_| out_of_memory())?;
    Ok(list)
}

#[inline]
pub fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    list.try_reserve(more).map_err(|_| out_of_memory())
}

#[inline]
pub fn push<T>(list: &mut Vec<T>, item: T) -> Result<()> {
    reserve(list, 1).map(|()| list.push(item))
}

pub fn copy<T: Copy>(items: &[T]) -> Result<Vec<T>> {
    let mut list = with_capacity(items.len())?;
    list.extend_from_slice(items);
    Ok(list)
}

/// Comes before many small allocations, such as `Arc`s, which have no way to fail.
pub fn check_headroom(bytes: usize) -> Result<()> {
    // The compiler may leave out an allocation that nothing uses.
    with_capacity::<u8>(bytes).map(|block| drop(std::hint::black_box(block)))
}
