//! Finds a batch to poll. Callers ask about each task, so each thread remembers its last batch, and
//! takes no lock that all threads share.

use std::cell::Cell;
use std::sync::{Arc, Weak};

use super::handles::{self, Key};
use super::types::mooncake::transfer_engine_t;
use crate::base::error::Result;
use crate::engine::Batch;

thread_local! {
    static LAST: Cell<Option<(Key, Weak<Batch>)>> = const { Cell::new(None) };
}

pub fn batch(engine: transfer_engine_t, id: u64) -> Result<Arc<Batch>> {
    let key = handles::key(engine);
    // The variable is gone only while its thread ends.
    let last = LAST.try_with(Cell::take).ok().flatten().filter(|(last, _)| *last == key);
    let (batch, weak) = match last.and_then(|(_, weak)| Some((weak.upgrade()?, weak))) {
        Some((batch, weak)) if batch.id == id && !batch.is_freed() => (batch, weak),
        _ => {
            let batch = handles::get(engine)?.batches.batch(id)?;
            let weak = Arc::downgrade(&batch);
            (batch, weak)
        }
    };
    let _ = LAST.try_with(|last| last.set(Some((key, weak))));
    Ok(batch)
}
