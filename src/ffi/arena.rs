//! Answers that a C caller owns: a struct and all that it points to, released by one call.

use std::any::Any;
use std::ffi::{c_char, c_void};

/// What the struct points to.
#[derive(Default)]
pub struct Arena(Vec<Box<dyn Any>>);

impl Arena {
    pub fn array<T: 'static>(&mut self, items: Vec<T>) -> *const T {
        // Moving a vector does not move its items.
        let start = items.as_ptr();
        self.0.push(Box::new(items));
        start
    }

    /// Adds a NUL.
    pub fn text(&mut self, bytes: impl AsRef<[u8]>) -> *const c_char {
        self.array([bytes.as_ref(), &[0]].concat()).cast()
    }

    /// The arena lies just before the struct, where `free` finds it whatever the struct's type.
    pub fn send<T: Copy>(self, head: T) -> *mut T {
        const { assert!(align_of::<T>() <= align_of::<Self>()) };
        // SAFETY: the allocation is checked, and has room and alignment for both values.
        unsafe {
            let start = libc::malloc(size_of::<Self>() + size_of::<T>()).cast::<Self>();
            assert!(!start.is_null(), "out of memory");
            start.write(self);
            let place = start.add(1).cast::<T>();
            place.write(head);
            place
        }
    }

    /// `head` came from `send`, and is not used again.
    pub unsafe fn free(head: *mut c_void) {
        // SAFETY: the caller's contract.
        unsafe {
            let start = head.cast::<Self>().sub(1);
            start.drop_in_place();
            libc::free(start.cast());
        }
    }
}
