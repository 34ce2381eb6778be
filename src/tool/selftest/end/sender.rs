//! Transfers between the same offsets of an end's buffer and its target's.

use std::ffi::CString;
use std::mem::MaybeUninit;
use std::ops::Range;
use std::time::Duration;

use ffi_support::FfiStr;

use super::buffer::Buffer;
use crate::ffi::mooncake::{OPCODE_WRITE, STATUS_COMPLETED, transfer_request_t, transfer_status_t};
use crate::ffi::weir::{
    WEIR_ERR_STILL_RUNNING, weir_allocate_batch_id, weir_cancel, weir_free_batch_id,
    weir_get_transfer_status, weir_notice_t, weir_op_desc_t, weir_submit_with_notice, weir_transfer_async,
    weir_wait,
};
use crate::tool::engine::{Engine, check};
use crate::tool::failure::Result;
use crate::tool::link::Op;
use crate::tool::memory::milliseconds;

/// Its local range lies in the buffer.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Descriptor(weir_op_desc_t);

pub struct Sender<'end> {
    pub engine: &'end Engine,
    pub buffer: &'end Buffer,
    pub peer: CString,
    /// Of the target's buffer.
    pub address: usize,
}

/// Dropping it cancels what is left of it.
pub struct Running<'end> {
    engine: &'end Engine,
    id: u64,
}

impl<'end> Sender<'end> {
    pub fn between(&self, local: &Range<usize>, remote_offset: usize) -> Descriptor {
        let remote_addr = self.address.wrapping_add(remote_offset);
        Descriptor(weir_op_desc_t { local_addr: self.buffer.address(local), remote_addr, len: local.len() })
    }

    /// Covers a range whose length is a power of two, in an order in which no two pieces can be merged.
    pub fn scatter(&self, range: Range<usize>, piece_bytes: usize) -> Vec<Descriptor> {
        let piece_bytes = piece_bytes.min(range.len());
        let count = range.len() / piece_bytes;
        // An odd step visits each piece once.
        let starts = (0..count).map(|index| range.start + index * 40_503 % count * piece_bytes);
        starts.map(|start| self.between(&(start..start + piece_bytes), start)).collect()
    }

    /// One `TransferSync`, and its code.
    pub fn transfer(&self, op: Op, list: &[Descriptor], timeout: Duration) -> u32 {
        // SAFETY: a `Descriptor` is transparent, and its local range is never freed.
        unsafe {
            self.engine.transfer(
                &self.peer,
                op,
                std::slice::from_raw_parts(list.as_ptr().cast(), list.len()),
                timeout,
            )
        }
    }

    pub fn start(&self, op: Op, list: &[Descriptor]) -> Result<Running<'end>> {
        let (engine, peer, mut id) = (self.engine, FfiStr::from_cstr(&self.peer), 0);
        // SAFETY: as in `transfer`, and `id` outlives the call.
        let code = unsafe {
            weir_transfer_async(engine.handle(), peer, op.in_c(), list.as_ptr().cast(), list.len(), &mut id)
        };
        check(code == 0).map(|()| Running { engine, id })
    }

    pub fn write_with_notice(&self, range: &Range<usize>, text: &str) -> Result<Running<'end>> {
        let (engine, name) = (self.engine, self.engine.name()?);
        let request = transfer_request_t {
            opcode: OPCODE_WRITE,
            source: self.buffer.pointer(range),
            target_id: engine.open(&self.peer)? as i32,
            target_offset: self.address.wrapping_add(range.start) as u64,
            length: range.len() as u64,
        };
        let notice = weir_notice_t {
            name: name.as_ptr(),
            name_len: name.count_bytes(),
            text: text.as_ptr().cast(),
            text_len: text.len(),
        };
        let running = Running { engine, id: weir_allocate_batch_id(engine.handle(), 1) };
        // SAFETY: the request and the notice outlive the call, and the local range is never freed.
        check(unsafe { weir_submit_with_notice(engine.handle(), running.id, &request, 1, notice) } == 0)?;
        Ok(running)
    }
}

impl Running<'_> {
    /// `None` if it still runs.
    pub fn wait(&self, limit: Duration) -> Option<Result<()>> {
        let code = weir_wait(self.engine.handle(), self.id, milliseconds(limit));
        (code != WEIR_ERR_STILL_RUNNING).then(|| check(code == 0))
    }

    pub fn cancel(&self) -> Result<()> {
        check(weir_cancel(self.engine.handle(), self.id) == 0)
    }

    /// Fails, with the cause, unless the task has completed.
    pub fn outcome_of(&self, task: usize) -> Result<()> {
        let mut status = MaybeUninit::<transfer_status_t>::uninit();
        // SAFETY: the result outlives the call, which fills it if it succeeds.
        check(unsafe {
            weir_get_transfer_status(self.engine.handle(), self.id, task, status.as_mut_ptr()) == 0
                && status.assume_init().status == STATUS_COMPLETED
        })
    }
}

impl Drop for Running<'_> {
    fn drop(&mut self) {
        let _ = self.cancel();
        weir_free_batch_id(self.engine.handle(), self.id);
    }
}
