//! An engine's calls. Each converts, calls the engine and raises its failure.

use std::sync::Arc;
use std::time::Instant;

use pyo3::prelude::*;
use weir::internal::base::error::{Error, ErrorKind};
use weir::internal::engine::Call;
use weir::internal::memory::{RegionSpec, check_region_count};
use weir::internal::wire::{Notice, Op};

use crate::arguments::{Bytes, Text, limit, sequence};
use crate::batch::Batch;
use crate::calls::{raising, released, released_in_drop};
use crate::handle::Handle;
use crate::loan::{Keepers, Loan};
use crate::spans::{Form, Spans};

#[pyclass(frozen, module = "weir._native")]
pub struct Engine {
    pub handle: Arc<Handle>,
    pub keepers: Keepers,
    pub is_registered_only: bool,
    #[pyo3(get)]
    name: String,
    /// As it is advertised, with the RPC port.
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    rpc_port: u16,
    /// Seconds.
    #[pyo3(get)]
    timeout: f64,
}

/// A name and a text.
pub type NoticeParts = (Bytes, Bytes);

pub fn notice_of((name, text): NoticeParts) -> Notice {
    Notice { name: name.0, text: text.0 }
}

pub fn op_of(is_write: bool) -> Op {
    if is_write { Op::Write } else { Op::Read }
}

impl Engine {
    pub fn call<'a>(&self, peer: &'a Text, is_write: bool, notice: Option<NoticeParts>) -> Call<'a> {
        Call {
            peer: &peer.0,
            op: op_of(is_write),
            notice: notice.map(notice_of),
            is_registered_only: self.is_registered_only,
            bound_to: None,
        }
    }
}

impl Drop for Engine {
    /// Before the keepers go.
    fn drop(&mut self) {
        released_in_drop(|| self.handle.destroy());
    }
}

#[pymethods]
impl Engine {
    #[new]
    fn new(
        py: Python<'_>,
        name: Text,
        metadata: Text,
        nics: Text,
        is_registered_only: bool,
    ) -> PyResult<Self> {
        let handle = Handle::start(py, name.0, metadata.0, nics.0)?;
        let (name, address, rpc_port, timeout) = handle.call(py, |engine| {
            Ok((
                engine.name().into(),
                engine.address(),
                engine.transports.overview().rpc_port,
                engine.timeout().as_secs_f64(),
            ))
        })?;
        Ok(Self { handle, keepers: Keepers::default(), is_registered_only, name, address, rpc_port, timeout })
    }

    fn install_nvlink(&self, py: Python<'_>) -> PyResult<()> {
        self.handle.call(py, |engine| {
            engine.transports.install_nvlink();
            Ok(())
        })
    }

    /// Gives what it kept alive.
    fn close(&self, py: Python<'_>) -> Vec<Py<PyAny>> {
        py.detach(|| self.handle.destroy());
        self.keepers.take_all(py)
    }

    /// Registers memory that stays in place for as long as `keeper` lives.
    unsafe fn lend(
        engine: Bound<'_, Self>,
        address: u64,
        nbytes: u64,
        keeper: Py<PyAny>,
        remote_accessible: bool,
    ) -> PyResult<Loan> {
        // SAFETY: the crate's contract.
        unsafe { Loan::new(engine, RegionSpec::host(address, nbytes, "*", remote_accessible), keeper) }
    }

    #[getter]
    fn is_closed(&self) -> bool {
        self.handle.get().is_err()
    }

    unsafe fn register(
        &self,
        addresses: &Bound<'_, PyAny>,
        capacities: &Bound<'_, PyAny>,
        location: Text,
        remote_accessible: bool,
    ) -> PyResult<()> {
        raising(addresses.py(), check_region_count(addresses.len().unwrap_or(0)))?;
        let (py, starts) = (addresses.py(), sequence("buffer_addresses", addresses)?);
        let lengths = sequence("capacities", capacities)?;
        self.handle.call(py, |engine| {
            if starts.len() != lengths.len() {
                let (starts, lengths) = (starts.len(), lengths.len());
                let sentence =
                    format!("there are {starts} addresses and {lengths} capacities; give as many of each");
                return Err(Error::new(ErrorKind::Invalid, sentence));
            }
            let spec = |(&start, &length)| RegionSpec::host(start, length, &location.0, remote_accessible);
            // SAFETY: the crate's contract.
            unsafe { engine.registrar.register(starts.iter().zip(&lengths).map(spec)) }?;
            if remote_accessible {
                engine.publication.await_publication();
            }
            Ok(())
        })
    }

    fn unregister(&self, addresses: &Bound<'_, PyAny>) -> PyResult<()> {
        let starts = sequence("buffer_addresses", addresses)?;
        // Closing has fenced every region.
        released(addresses.py(), || {
            self.handle.get().map_or(Ok(()), |engine| engine.registrar.unregister(&starts))
        })
    }

    unsafe fn transfer(
        &self,
        py: Python<'_>,
        peer: Text,
        is_write: bool,
        spans: &Spans,
        notice: Option<NoticeParts>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let (call, timeout) = (self.call(&peer, is_write, notice), limit(timeout)?);
        // SAFETY: the crate's contract.
        self.handle.call(py, |engine| unsafe {
            match &spans.0 {
                Form::Listed(columns) => engine.batches.transfer(call, columns.iter(), timeout),
                Form::Computed(pieces) => engine.batches.transfer(call, pieces.spans(), timeout),
            }
        })
    }

    unsafe fn begin(
        engine: Bound<'_, Self>,
        peer: Text,
        is_write: bool,
        spans: &Spans,
        notice: Option<NoticeParts>,
    ) -> PyResult<Batch> {
        let (py, call, began) = (engine.py(), engine.get().call(&peer, is_write, notice), Instant::now());
        // SAFETY: the crate's contract.
        let batch = engine.get().handle.call(py, |engine| unsafe {
            match &spans.0 {
                Form::Listed(columns) => engine.batches.begin(call, columns.iter()),
                Form::Computed(pieces) => engine.batches.begin(call, pieces.spans()),
            }
        })?;
        Batch { engine: engine.unbind(), batch, peer: peer.0, began }.unless_interrupted(py)
    }

    fn notify(&self, py: Python<'_>, peer: Text, name: Bytes, text: Bytes) -> PyResult<()> {
        self.handle.call(py, |engine| engine.peers.notify_by_name(&peer.0, notice_of((name, text))))
    }

    fn take_notices(&self, py: Python<'_>) -> PyResult<Vec<(Vec<u8>, Vec<u8>)>> {
        let notices = self.handle.call(py, |engine| Ok(engine.take_notices()))?;
        Ok(notices.into_iter().map(|notice| (notice.name, notice.text)).collect())
    }

    /// Only a new name waits for the peer.
    fn open(&self, py: Python<'_>, peer: Text) -> PyResult<()> {
        self.handle.call(py, |engine| engine.peers.open_segment(&peer.0).map(drop))
    }

    fn probe(&self, py: Python<'_>, peer: Text) -> PyResult<()> {
        self.handle.call(py, |engine| engine.peers.probe(&peer.0))
    }

    fn fence(&self, py: Python<'_>, peer: Text) -> PyResult<()> {
        self.handle.call(py, |engine| engine.fence(&peer.0))
    }

    /// The address and length of each region that a peer lends now, in order of registration.
    fn regions_of(&self, py: Python<'_>, peer: Text) -> PyResult<Vec<(u64, u64)>> {
        self.handle.call(py, |engine| {
            let description = engine.peers.describe_segment(engine.peers.open_segment(&peer.0)?, true)?;
            Ok(description.metadata.buffers.iter().map(|buffer| (buffer.addr, buffer.length)).collect())
        })
    }

    fn metrics(&self, py: Python<'_>, is_prometheus: bool) -> PyResult<String> {
        self.handle.call(py, |engine| {
            let report = engine.metrics();
            Ok(if is_prometheus { report.to_prometheus() } else { report.to_json() })
        })
    }
}
