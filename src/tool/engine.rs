//! A safe wrapper around an engine of the C ABI.

use std::ffi::{CStr, CString, c_char};
use std::ptr::null_mut;

use crate::base::metrics::{Chosen, Report};
use crate::ffi::mooncake::{
    createTransferEngine, destroyTransferEngine, getLocalIpAndPort, installTransport, openSegment,
    removeLocalSegment, showLinks, transfer_engine_t,
};
use crate::ffi::weir::{
    WEIR_METRICS_JSON, weir_auto_install, weir_counter, weir_describe_segment, weir_free, weir_last_error,
    weir_metrics_text, weir_notice_t, weir_notify, weir_probe, weir_take_notices,
};
use ffi_support::FfiStr;
use serde::Deserialize;

use crate::tool::failure::{Failure, Kind, Result, failure};
use crate::tool::link::Link;

pub const LOOPBACK: &str = "127.0.0.1";
pub const NO_STORE: &str = "P2PHANDSHAKE";

pub fn last_error(kind: Kind) -> Failure {
    // SAFETY: the text ends in NUL, and lasts until this thread's next failure.
    let message = unsafe { CStr::from_ptr(weir_last_error()) }.to_string_lossy();
    // It starts with the name of a function that the user never called.
    Failure::new(kind, message.split_once(": ").map_or(&*message, |(_, rest)| rest).into())
}

fn check_as(kind: Kind, succeeded: bool) -> Result<()> {
    if succeeded { Ok(()) } else { Err(last_error(kind)) }
}

pub fn check(succeeded: bool) -> Result<()> {
    check_as(Kind::Failed, succeeded)
}

/// Arguments and variables hold no NUL, so one can only have come from a peer, and then names nothing.
pub fn c_text(text: &str) -> CString {
    CString::new(text).unwrap_or_default()
}

/// # Safety
/// `start` leads to `length` bytes.
unsafe fn text_at(start: *const c_char, length: usize) -> String {
    // SAFETY: the caller's contract.
    String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(start.cast(), length) }).into_owned()
}

/// One of `showLinks`' NICs.
#[derive(Deserialize)]
pub struct Nic {
    pub device: String,
    pub port: u8,
    pub gid: String,
    pub gid_index: u8,
    pub mtu: u32,
    pub speed_gbps: f64,
}

pub struct Segment {
    pub protocol: String,
    /// The address and length of each region that is open to peers.
    pub regions: Vec<(u64, u64)>,
}

pub struct Engine(transfer_engine_t);

// SAFETY: the ABI lets any thread call any function.
unsafe impl Sync for Engine {}

impl Engine {
    /// With no transport yet.
    pub fn create(metadata: &str, name: &str) -> Result<Self> {
        let (metadata, name, text) = (c_text(metadata), c_text(name), FfiStr::from_cstr);
        let engine = Self(createTransferEngine(text(&metadata), text(&name), text(&name), 0, 0));
        check(!engine.0.is_null()).map(|()| engine)
    }

    /// Starts an engine on `host`, at a free port, with the transport that `link` belongs to.
    pub fn start(host: &str, link: Link) -> Result<Self> {
        Self::create(NO_STORE, host)?.with(Some(link))
    }

    /// Installs the transport of `link`, or else the one that auto-discovery would.
    pub fn with(self, link: Option<Link>) -> Result<Self> {
        let Some(link) = link else { return self.with_nics("") };
        let transport = if link == Link::Rdma { c"rdma" } else { c"tcp" };
        // SAFETY: the arguments may be NULL.
        let installed = unsafe { installTransport(self.0, FfiStr::from_cstr(transport), null_mut()) };
        check_as(Kind::Unavailable, !installed.is_null()).map(|()| self)
    }

    /// RDMA on these NICs, or on all if `names` is empty; TCP if there is none.
    pub fn with_nics(self, names: &str) -> Result<Self> {
        check_as(Kind::Unavailable, weir_auto_install(self.0, FfiStr::from_cstr(&c_text(names))) == 0)
            .map(|()| self)
    }

    /// RDMA on these NICs, or the reason why not.
    pub fn with_only(self, nics: &[&str]) -> Result<Self> {
        let topology = c_text(&serde_json::json!({"cpu:0": [nics, []]}).to_string());
        let mut arguments = [topology.as_ptr().cast_mut().cast(), null_mut()];
        // SAFETY: the first argument is a C string, which is only read.
        let installed =
            unsafe { installTransport(self.0, FfiStr::from_cstr(c"rdma"), arguments.as_mut_ptr()) };
        check_as(Kind::Unavailable, !installed.is_null()).map(|()| self)
    }

    pub fn handle(&self) -> transfer_engine_t {
        self.0
    }

    /// The name that peers open.
    pub fn name(&self) -> Result<CString> {
        let mut name = [0u8; 600];
        // SAFETY: the length is the buffer's.
        check(unsafe { getLocalIpAndPort(self.0, name.as_mut_ptr().cast(), name.len()) } == 0)?;
        Ok(CStr::from_bytes_until_nul(&name).unwrap_or_default().into())
    }

    pub fn counter(&self, name: &str) -> Result<u64> {
        let mut value = 0;
        // SAFETY: `value` outlives the call.
        check(unsafe { weir_counter(self.0, FfiStr::from_cstr(&c_text(name)), &mut value) } == 0)?;
        Ok(value)
    }

    pub fn metrics(&self) -> Result<Report> {
        let mut answer = null_mut();
        // SAFETY: on success `answer` leads to text of that length, until it is freed.
        let json = unsafe {
            check(weir_metrics_text(self.0, WEIR_METRICS_JSON, &mut answer) == 0)?;
            let json = text_at((*answer).text, (*answer).length);
            weir_free(answer.cast());
            json
        };
        serde_json::from_str(&json).map_err(|why| failure!(Failed, "cannot read the engine's metrics: {why}"))
    }

    /// The link of the only peer that this engine has opened. `None` if they have none in common.
    pub fn chosen_link(&self) -> Result<Option<Chosen>> {
        Ok(self.metrics()?.peers.into_values().find_map(|peer| peer.chosen))
    }

    /// The NICs in use.
    pub fn nics(&self) -> Result<Vec<Nic>> {
        #[derive(Deserialize)]
        struct Links {
            local_nics: Vec<Nic>,
        }
        let mut json = vec![0u8; 1 << 20];
        // SAFETY: the length is the buffer's.
        check(unsafe { showLinks(self.0, json.as_mut_ptr().cast(), json.len(), 1) } == 0)?;
        serde_json::from_slice(CStr::from_bytes_until_nul(&json).unwrap_or_default().to_bytes())
            .map(|links: Links| links.local_nics)
            .map_err(|why| failure!(Failed, "cannot read showLinks' answer: {why}"))
    }

    /// Gives the peer's segment id.
    pub fn open(&self, peer: &CStr) -> Result<u64> {
        u64::try_from(openSegment(self.0, FfiStr::from_cstr(peer))).map_err(|_| last_error(Kind::Unreachable))
    }

    pub fn describe(&self, segment: u64) -> Result<Segment> {
        let mut answer = null_mut();
        // SAFETY: no description has version 0, so on success `answer` leads to one, until it is freed.
        unsafe {
            check_as(Kind::Unreachable, weir_describe_segment(self.0, segment, false, 0, &mut answer) == 0)?;
            let buffers = std::slice::from_raw_parts((*answer).buffers, (*answer).buffer_count);
            let segment = Segment {
                protocol: CStr::from_ptr((*answer).protocol).to_string_lossy().into_owned(),
                regions: buffers.iter().map(|buffer| (buffer.addr, buffer.length)).collect(),
            };
            weir_free(answer.cast());
            Ok(segment)
        }
    }

    pub fn probe(&self, peer: &CStr) -> Result<()> {
        check_as(Kind::Unreachable, weir_probe(self.0, FfiStr::from_cstr(peer)) == 0)
    }

    pub fn forget(&self, peer: &CStr) {
        removeLocalSegment(self.0, FfiStr::from_cstr(peer));
    }

    /// The notice carries this engine's name.
    pub fn notify(&self, peer: &CStr, text: &str) -> Result<()> {
        let name = self.name()?;
        let (name_len, text_len) = (name.count_bytes(), text.len());
        let notice = weir_notice_t { name: name.as_ptr(), name_len, text: text.as_ptr().cast(), text_len };
        // SAFETY: both parts outlive the call.
        check_as(Kind::Unreachable, unsafe { weir_notify(self.0, FfiStr::from_cstr(peer), notice) } == 0)
    }

    /// Each with the name that its sender gave.
    pub fn take_notices(&self) -> Result<Vec<(CString, String)>> {
        let mut answer = null_mut();
        // SAFETY: on success `answer` is NULL, or leads to that many notices until it is freed.
        unsafe {
            check(weir_take_notices(self.0, &mut answer) == 0)?;
            let items =
                answer.as_ref().map_or(&[][..], |all| std::slice::from_raw_parts(all.items, all.count));
            let convert = |notice: &weir_notice_t| {
                (CStr::from_ptr(notice.name).into(), text_at(notice.text, notice.text_len))
            };
            let notices = items.iter().map(convert).collect();
            weir_free(answer.cast());
            Ok(notices)
        }
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        destroyTransferEngine(self.0);
    }
}
