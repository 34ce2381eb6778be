//! A layout of the engine's, and its transfers.

use std::time::Instant;

use pyo3::prelude::*;
use weir::internal::base::error::Result;
use weir::internal::engine::{self, Call, Layer, Pieces, Pool};

use crate::arguments::{Text, Unsigned, limit, sequence};
use crate::batch::{Batch, Stream};
use crate::calls::invalid;
use crate::engine::{Engine, NoticeParts, notice_of, op_of};

/// The fields of a `Pool`, in order.
type PoolParts = (Unsigned, Unsigned, Unsigned, Unsigned);

/// Dropping it frees the layout.
#[pyclass(frozen, module = "weir._native")]
pub struct Layout {
    engine: Py<Engine>,
    id: u64,
}

/// The local and the remote page numbers, the first layer and the number of layers.
pub struct Pages {
    local: Vec<u64>,
    remote: Vec<u64>,
    first_layer: usize,
    layer_count: usize,
}

/// Servers pad their page tables with -1, so a negative number is named like any other that is out of range.
fn page_numbers(name: &str, numbers: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
    sequence(name, numbers).map_err(|why| {
        let negative = || {
            let mut pages =
                numbers.try_iter().ok()?.map_while(|page| page.ok()?.extract::<i64>().ok()).enumerate();
            pages.find(|&(_, page)| page < 0)
        };
        let is_sized =
            why.is_instance_of::<pyo3::exceptions::PyTypeError>(numbers.py()) && numbers.len().is_ok();
        is_sized.then(negative).flatten().map_or(why, |(place, page)| {
            invalid(numbers.py(), format!("{name}[{place}] is {page}; number the pages from 0"))
        })
    })
}

impl<'py> FromPyObject<'_, 'py> for Pages {
    type Error = PyErr;

    fn extract(parts: Borrowed<'_, 'py, PyAny>) -> PyResult<Self> {
        let (local, remote, first_layer, layer_count) = parts.extract()?;
        let (local, remote) = (page_numbers("local_pages", &local)?, page_numbers("remote_pages", &remote)?);
        Ok(Self { local, remote, first_layer, layer_count })
    }
}

impl Layout {
    fn run<T: Send>(
        &self,
        py: Python<'_>,
        (is_write, pages, notice): (bool, Pages, Option<NoticeParts>),
        work: impl FnOnce(&engine::Engine, Call<'_>, &Pieces<'_>) -> Result<T> + Send,
    ) -> PyResult<T> {
        self.engine.get().handle.call(py, |engine| {
            let layout = engine.layouts.get(self.id)?;
            let pieces = layout.pieces(pages.first_layer, pages.layer_count, &pages.local, &pages.remote)?;
            work(engine, layout.call(op_of(is_write), notice.map(notice_of)), &pieces)
        })
    }
}

#[pymethods]
impl Layout {
    #[new]
    fn new(
        engine: Bound<'_, Engine>,
        peer: Text,
        layers: Vec<(PoolParts, PoolParts, Unsigned, Unsigned)>,
    ) -> PyResult<Self> {
        let pool = |parts: &PoolParts| Pool {
            address: parts.0.0,
            page_count: parts.1.0,
            page_stride: parts.2.0,
            piece_stride: parts.3.0,
        };
        let layers = layers.iter().map(|(local, remote, bytes, count)| Layer {
            local: pool(local),
            remote: pool(remote),
            piece_bytes: bytes.0,
            piece_count: count.0,
        });
        let id = engine.get().handle.call(engine.py(), |engine| engine.layouts.create(&peer.0, layers))?;
        Ok(Self { engine: engine.unbind(), id })
    }

    fn transfer(
        &self,
        py: Python<'_>,
        is_write: bool,
        pages: Pages,
        notice: Option<NoticeParts>,
        timeout: Option<f64>,
    ) -> PyResult<()> {
        let timeout = limit(timeout)?;
        // SAFETY: a layout's transfers use only registered memory.
        self.run(py, (is_write, pages, notice), |engine, call, pieces| unsafe {
            engine.batches.transfer(call, pieces.spans(), timeout)
        })
    }

    unsafe fn begin(
        &self,
        py: Python<'_>,
        is_write: bool,
        pages: Pages,
        notice: Option<NoticeParts>,
        stream: Option<Stream>,
        timeout: Option<f64>,
    ) -> PyResult<Batch> {
        let (began, timeout) = (Instant::now(), limit(timeout)?);
        let (peer, batch) = self.run(py, (is_write, pages, notice), |engine, call, pieces| {
            let peer = call.peer.to_owned();
            // SAFETY: as in `transfer`, and the crate's contract for the stream.
            let batch = unsafe {
                match stream {
                    Some(stream) => engine.ordering.begin(call, pieces.spans(), stream.0, timeout),
                    None => engine.batches.begin(call, pieces.spans()),
                }
            };
            Ok((peer, batch?))
        })?;
        Batch { engine: self.engine.clone_ref(py), batch, peer, began }.unless_interrupted(py)
    }

    /// A second call does nothing, and nor does one after the engine has closed.
    fn close(&self) {
        let _ = self.engine.get().handle.get().map(|engine| engine.layouts.free(self.id));
    }
}

impl Drop for Layout {
    fn drop(&mut self) {
        self.close();
    }
}
