//! The open batches, which makes a batch id a checked handle.

use std::collections::BTreeMap;
use std::sync::{Arc, RwLock};

use super::batch::Batch;
use crate::base::counters::{Counter, Held};
use crate::base::error::{Error, Result, error};
use crate::base::sync::{read, write};

const BATCHES_MAX: usize = 1 << 20;

#[derive(Default)]
pub struct BatchTable(RwLock<BTreeMap<u64, (Arc<Batch>, Held)>>);

impl BatchTable {
    pub fn insert(&self, batch: &Arc<Batch>) -> Result<()> {
        let mut batches = write(&self.0);
        if batches.len() == BATCHES_MAX {
            return Err(error!(
                Limit,
                "an engine holds at most {BATCHES_MAX} batches; free finished ones with freeBatchID"
            ));
        }
        batches.insert(batch.id, (batch.clone(), batch.context.counters.hold(Counter::Batches)));
        Ok(())
    }

    pub fn get(&self, id: u64) -> Result<Arc<Batch>> {
        read(&self.0).get(&id).map(|(batch, _)| batch.clone()).ok_or_else(|| unknown(id))
    }

    pub fn remove(&self, id: u64) -> Result<()> {
        write(&self.0).remove(&id).map(|(batch, _)| batch.mark_freed()).ok_or_else(|| unknown(id))
    }

    pub fn all(&self) -> Vec<Arc<Batch>> {
        read(&self.0).values().map(|(batch, _)| batch.clone()).collect()
    }

    pub fn clear(&self) {
        let mut batches = write(&self.0);
        batches.values().for_each(|(batch, _)| batch.mark_freed());
        batches.clear();
    }
}

fn unknown(id: u64) -> Error {
    error!(Invalid, "{id:#x} is not a batch of this engine: it was freed, or never allocated")
}
