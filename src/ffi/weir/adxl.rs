//! The calls behind `adxl::AdxlEngine` and `hixl::Hixl`.

use std::ffi::{c_char, c_int, c_void};
use std::mem::MaybeUninit;
use std::ptr::{null_mut, without_provenance_mut};
use std::sync::Arc;
use std::time::Duration;

use ffi_support::FfiStr;

use super::adxl_codes::{WEIR_ADXL_COMPLETED, WEIR_ADXL_FAILED, WEIR_ADXL_WAITING, is_host, logged};
use super::{Address, weir_adxl_vendor_t, weir_op_desc_t, weir_op_t};
use crate::adxl::{Adxl, Descriptor, Memory, Options};
use crate::base::error::{Result, error};
use crate::base::settings::Settings;
use crate::ffi::arguments::{self, array, output, text};
use crate::ffi::handles;

/// The engine behind an adxl::AdxlEngine or a hixl::Hixl. The weir_adxl_* functions are those classes'
/// methods: each gives a WEIR_SYNC_* code, or the vendor's in guard mode, and logs one line if it fails.
pub type weir_adxl_t = *mut c_void;

#[repr(C)]
pub struct weir_option_t {
    pub key: *const c_char,
    pub value: *const c_char,
}

const PEER: &str = "the peer's name";

fn engine(adxl: weir_adxl_t) -> Result<Arc<Adxl>> {
    handles::get_adxl(adxl.addr())
        .ok_or_else(|| error!(Invalid, "the engine is not running; call Initialize first, and after a fork"))
}

fn timeout(milliseconds: i32) -> Result<Duration> {
    let positive = u64::try_from(milliseconds).ok().filter(|&milliseconds| milliseconds > 0);
    positive
        .map(Duration::from_millis)
        .ok_or_else(|| error!(Invalid, "the timeout is {milliseconds}; pass at least 1"))
}

unsafe fn descriptors<'a>(descs: *const weir_op_desc_t, count: usize) -> Result<&'a [Descriptor]> {
    const { assert!(size_of::<Descriptor>() == size_of::<weir_op_desc_t>()) };
    // SAFETY: the contract in `ffi`. Both types are the same three words.
    unsafe { array(descs.cast(), count, "descs") }
}

/// Starts an engine that listens at `name`, and writes it to `*adxl`, which must hold NULL or a finalized
/// one. `vendor` is NULL, or turns on guard mode. The option "weir.FailTogether" = "1" makes a request that
/// is reported as failed stop every other request to its peer.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_initialize(
    adxl: *mut weir_adxl_t,
    name: FfiStr<'_>,
    options: *const weir_option_t,
    option_count: usize,
    vendor: *const weir_adxl_vendor_t,
) -> u32 {
    // SAFETY: the contract in `ffi`.
    logged("Initialize", || unsafe {
        let place = output(adxl, "adxl")?;
        if engine(place.assume_init()).is_ok() {
            return Err(error!(Invalid, "the engine is already running; call Finalize first").into());
        }
        let (name, mut chosen) = (text(&name, "the name")?, Options::default());
        for option in array(options, option_count, "options")? {
            // An option that is not text is none that Weir knows.
            let [key, value] = [option.key, option.value].map(|string| FfiStr::from_raw(string).as_opt_str());
            key.zip(value).inspect(|(key, value)| chosen.set(key, value));
        }
        let started = Adxl::initialize(
            name,
            &chosen,
            Settings::from_environment()?,
            super::adxl_vendor::adopt(vendor)?,
        )?;
        place.write(without_provenance_mut(handles::insert_adxl(started)));
        Ok(())
    })
}

/// Ends all transfers and fences the regions that are left. Does nothing if the engine is not running.
#[unsafe(no_mangle)]
pub extern "C" fn weir_adxl_finalize(adxl: weir_adxl_t) {
    logged("Finalize", || {
        engine(adxl).iter().for_each(|engine| engine.finalize());
        handles::remove_adxl(adxl.addr());
        Ok(())
    });
}

/// `mem_type` is a WEIR_ADXL_MEM_* value. Weir itself asks the device's runtime instead.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_register_mem(
    adxl: weir_adxl_t,
    addr: Address,
    len: usize,
    mem_type: c_int,
    mem_handle: *mut *mut c_void,
) -> u32 {
    // SAFETY: the contract in `ffi`. The C caller lends the memory until it deregisters it.
    logged("RegisterMem", || unsafe {
        let place = output(mem_handle, "mem_handle")?.write(null_mut());
        let memory = Memory { start: addr, length: len, is_host: is_host(mem_type)? };
        *place = without_provenance_mut(engine(adxl)?.register(memory)? as usize);
        Ok(())
    })
}

/// A fence, as unregisterLocalMemory is.
#[unsafe(no_mangle)]
pub extern "C" fn weir_adxl_deregister_mem(adxl: weir_adxl_t, mem_handle: *mut c_void) -> u32 {
    logged("DeregisterMem", || engine(adxl)?.deregister(mem_handle.addr() as u64))
}

/// Succeeds at once if the link exists. Transfers need no call to this.
#[unsafe(no_mangle)]
pub extern "C" fn weir_adxl_connect(adxl: weir_adxl_t, remote_engine: FfiStr<'_>, timeout_ms: i32) -> u32 {
    logged("Connect", || engine(adxl)?.connect(text(&remote_engine, PEER)?, timeout(timeout_ms)?))
}

/// Ends the earlier transfers to a peer, connected or not. Those that are moving get time to complete.
#[unsafe(no_mangle)]
pub extern "C" fn weir_adxl_disconnect(adxl: weir_adxl_t, remote_engine: FfiStr<'_>, timeout_ms: i32) -> u32 {
    // Its caller is about to reuse the buffers, so no timeout is a reason to refuse.
    let timeout = timeout(timeout_ms).unwrap_or_default();
    logged("Disconnect", || engine(adxl)?.disconnect(text(&remote_engine, PEER)?, timeout))
}

/// As TransferSync.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_transfer_sync(
    adxl: weir_adxl_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_op_desc_t,
    count: usize,
    timeout_ms: i32,
) -> u32 {
    // SAFETY: the contract in `ffi`.
    logged("TransferSync", || unsafe {
        let (peer, op) = (text(&remote_engine, PEER)?, arguments::op(op)?);
        engine(adxl)?.transfer(peer, op, descriptors(descs, count)?, timeout(timeout_ms)?)
    })
}

/// Starts a transfer. `*request` is never NULL after success, and never a value that it has been before.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_transfer_async(
    adxl: weir_adxl_t,
    remote_engine: FfiStr<'_>,
    op: MaybeUninit<weir_op_t>,
    descs: *const weir_op_desc_t,
    count: usize,
    request: *mut *mut c_void,
) -> u32 {
    // SAFETY: the contract in `ffi`.
    logged("TransferAsync", || unsafe {
        let place = output(request, "request")?.write(null_mut());
        let (peer, op) = (text(&remote_engine, PEER)?, arguments::op(op)?);
        *place = without_provenance_mut(engine(adxl)?.start(peer, op, descriptors(descs, count)?)? as usize);
        Ok(())
    })
}

/// Writes WEIR_ADXL_WAITING, WEIR_ADXL_COMPLETED or WEIR_ADXL_FAILED. The last two free the request.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn weir_adxl_get_transfer_status(
    adxl: weir_adxl_t,
    request: *mut c_void,
    state: *mut c_int,
) -> u32 {
    logged("GetTransferStatus", || {
        // SAFETY: the contract in `ffi`.
        let state = unsafe { output(state, "state") }?.write(WEIR_ADXL_FAILED);
        match engine(adxl)?.poll(request.addr() as u64)? {
            None => *state = WEIR_ADXL_WAITING,
            Some(Ok(())) => *state = WEIR_ADXL_COMPLETED,
            Some(failed) => _ = logged("TransferAsync", || failed),
        }
        Ok(())
    })
}
