//! Transfers that are ordered on a CUDA stream.

use std::time::Instant;

use pyo3::prelude::*;

use crate::arguments::{Text, limit};
use crate::batch::{Batch, Stream};
use crate::engine::{Engine, NoticeParts};
use crate::spans::{Form, Spans};

#[pyfunction]
pub unsafe fn begin_on_stream(
    engine: Bound<'_, Engine>,
    peer: Text,
    is_write: bool,
    spans: &Spans,
    notice: Option<NoticeParts>,
    stream: Stream,
    timeout: Option<f64>,
) -> PyResult<Batch> {
    let (py, call, began) = (engine.py(), engine.get().call(&peer, is_write, notice), Instant::now());
    let timeout = limit(timeout)?;
    // SAFETY: the crate's contract.
    let batch = engine.get().handle.call(py, |engine| unsafe {
        match &spans.0 {
            Form::Listed(columns) => engine.ordering.begin(call, columns.iter(), stream.0, timeout),
            Form::Computed(pieces) => engine.ordering.begin(call, pieces.spans(), stream.0, timeout),
        }
    })?;
    Batch { engine: engine.unbind(), batch, peer: peer.0, began }.unless_interrupted(py)
}
