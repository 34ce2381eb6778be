//! `weir._native`: the engine for Python. `import weir` and `mooncake.engine` are both written over it.
//!
//! # Safety
//! An address that Python passes to an `unsafe` function is valid as one from C would be. `import weir` passes only those of objects
//! that it keeps alive, and `mooncake.engine` hands the duty on to its callers, as stock does.

mod arguments;
mod batch;
mod buffer;
mod calls;
mod column;
mod doorbell;
mod engine;
mod handle;
mod layout;
mod loan;
mod spans;
mod streams;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use std::ffi::OsString;
    use std::sync::atomic::Ordering::Relaxed;

    use pyo3::prelude::*;
    use pyo3::types::PyBytes;
    use weir::internal::base::logging;
    use weir::internal::wire::encode_json;

    use crate::arguments::{Text, Unsigned, bytes_of, names};
    #[pymodule_export]
    use crate::batch::Batch;
    #[pymodule_export]
    use crate::buffer::Pin;
    use crate::calls::released;
    #[pymodule_export]
    use crate::doorbell::Doorbell;
    #[pymodule_export]
    use crate::engine::Engine;
    use crate::handle::IS_EXITING;
    #[pymodule_export]
    use crate::layout::Layout;
    #[pymodule_export]
    use crate::loan::Loan;
    #[pymodule_export]
    use crate::spans::Spans;
    #[pymodule_export]
    use crate::streams::begin_on_stream;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_init]
    fn start(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::calls::learn_exceptions(module.py())
    }

    /// Raises `TypeError` for what would not pass as an address or a length.
    #[pyfunction]
    fn unsigned(number: Unsigned) -> u64 {
        number.0
    }

    /// Raises `TypeError` for what would not pass as a name.
    #[pyfunction]
    fn text(text: Text) -> String {
        text.0
    }

    #[pyfunction]
    fn as_bytes<'py>(data: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyBytes>> {
        let bytes = bytes_of(data, |_| Ok(()))?;
        // Unlike `new`, it raises if there is no memory.
        PyBytes::new_with(data.py(), bytes.len(), |room| {
            room.copy_from_slice(&bytes);
            Ok(())
        })
    }

    #[pyfunction]
    fn warn(py: Python<'_>, line: Text) {
        logging::start();
        let level = if IS_EXITING.load(Relaxed) { log::Level::Debug } else { log::Level::Warn };
        // Standard error may be a full pipe.
        py.detach(|| log::log!(target: "weir::python", level, "{}", line.0));
    }

    #[pyfunction]
    fn find_nics(py: Python<'_>, nics: Text) -> PyResult<String> {
        let topology = released(py, || weir::internal::engine::find_nics(&names(&nics.0)))?;
        Ok(String::from_utf8_lossy(&encode_json(&topology)).into_owned())
    }

    /// Runs the `weir` command. Only `weir.__main__` calls it, as the first thing that its process does.
    #[pyfunction]
    unsafe fn run_tool(py: Python<'_>, program: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
        // SAFETY: that process has started no thread.
        py.detach(|| unsafe { weir::internal::tool::main(&program, arguments) })
    }
}
