//! Makes what a NIC has read into a GPU visible to that GPU's queued kernels, before any task shows it as completed.

use std::sync::Arc;

use crate::base::error::Error;
use crate::link::job::{HoldId, Outcomes};
use crate::memory::{Device, Region, distinct};
use crate::wire::Op;

struct Flushing {
    devices: Vec<Arc<dyn Device>>,
    outcomes: Arc<dyn Outcomes>,
}

/// Changes only a read into memory that a NIC reaches, on a GPU that does not order such writes by itself.
/// Gives whether it has.
pub fn add_to(outcomes: &mut Arc<dyn Outcomes>, op: Op, regions: &[Arc<Region>]) -> bool {
    let direct = regions.iter().filter(|region| op == Op::Read && !region.is_staged());
    let devices = distinct(direct.filter_map(|region| region.spec.device.as_ref()));
    let devices = Vec::from_iter(devices.into_iter().filter(|device| device.needs_flush()).cloned());
    let is_needed = !devices.is_empty();
    if is_needed {
        *outcomes = Arc::new(Flushing { devices, outcomes: outcomes.clone() });
    }
    is_needed
}

impl Outcomes for Flushing {
    fn end(&self, tasks: &mut dyn ExactSizeIterator<Item = u32>, failure: Option<Error>) {
        // Not after a failure, so that a cancel does not wait for the driver.
        let flush = || self.devices.iter().try_for_each(|device| device.flush_nic_writes()).err();
        self.outcomes.end(tasks, failure.or_else(flush));
    }

    fn hold(&self) -> HoldId {
        self.outcomes.hold()
    }

    fn release(&self, hold: HoldId) {
        self.outcomes.release(hold);
    }

    fn has_notice(&self) -> bool {
        self.outcomes.has_notice()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Mutex;

    use super::*;
    use crate::base::error::{Result, error};
    use crate::base::sync::lock;
    use crate::memory::{DeviceCopy, Direction, KeyTable, Keys, Lent, PinnedMemory, RegionSpec, RegionTable};

    /// Stands for both the GPU and the batch.
    #[derive(Default)]
    struct Diary(Mutex<Vec<&'static str>>);

    // SAFETY: it touches no memory, and gives none.
    unsafe impl Device for Diary {
        fn name(&self) -> &str {
            "cuda:0"
        }

        unsafe fn copy(&self, _: Direction, _: &[DeviceCopy]) -> Result<()> {
            unreachable!("nothing is staged")
        }

        fn allocate_pinned(self: Arc<Self>, _: usize) -> Result<Box<dyn PinnedMemory>> {
            unreachable!("nothing is staged")
        }

        fn needs_flush(&self) -> bool {
            true
        }

        fn flush_nic_writes(&self) -> Result<()> {
            lock(&self.0).push("flush");
            Ok(())
        }
    }

    impl Outcomes for Diary {
        fn end(&self, _: &mut dyn ExactSizeIterator<Item = u32>, _: Option<Error>) {
            lock(&self.0).push("end");
        }

        fn hold(&self) -> HoldId {
            HoldId::default()
        }

        fn release(&self, _: HoldId) {}
    }

    #[test]
    fn only_a_read_by_a_nic_is_flushed_and_before_it_completes() {
        let calls = |op, has_key: bool| {
            let diary = Arc::<Diary>::default();
            let spec = RegionSpec { device: Some(diary.clone()), ..RegionSpec::host(4096, 1, "*", true) };
            // SAFETY: nothing touches the range.
            let regions = RegionTable::default().prepare(vec![unsafe { Lent::new(spec) }]).unwrap();
            if has_key {
                regions[0]
                    .keys
                    .get_or_init(|| KeyTable::new(1, 1, 1))
                    .set(0, [Keys { local: 1, remote: 1 }].into_iter());
            }
            let mut outcomes: Arc<dyn Outcomes> = diary.clone();
            add_to(&mut outcomes, op, &regions);
            outcomes.count_and_complete(0..1, &|_, _| ());
            outcomes.end(&mut (1..2), Some(error!(Cancelled, "it was cancelled")));
            lock(&diary.0).join(" ")
        };
        assert_eq!(
            [calls(Op::Read, true), calls(Op::Read, false), calls(Op::Write, true)],
            ["flush end end", "end end", "end end"]
        );
    }
}
