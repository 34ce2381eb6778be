//! A loom model of withdrawing: `withdrawals.rs` itself, compiled again on loom's primitives.

#[allow(dead_code, clippy::duplicate_mod)]
#[path = "withdrawals.rs"]
mod withdrawals;

use std::sync::Arc;

use withdrawals::Withdrawals;

use crate::base::error::error;
use crate::base::model::{self as sync, Byte, Mutex, lock};

#[test]
fn a_withdrawal_ends_a_job_wherever_it_is_between_two_links() {
    for (from, to) in [(0, 1), (1, 0)] {
        loom::model(move || {
            // Each link says whether it has the job.
            let links = Arc::new([0, 1].map(|link| Mutex::new(link == from)));
            let (withdrawals, has_ended) = (Arc::<Withdrawals<()>>::default(), Arc::<Byte>::default());
            let (mover_links, moves, ending) = (links.clone(), withdrawals.clone(), has_ended.clone());
            loom::thread::spawn(move || {
                let mut source = lock(&mover_links[from]);
                let Some(moving) = std::mem::take(&mut *source).then(|| moves.begin_move(vec![()])) else {
                    return;
                };
                drop(source);
                let mut target = lock(&mover_links[to]);
                if moving.withdrawals().is_empty() {
                    *target = true
                } else {
                    ending.write(1)
                }
                drop(moving);
            });
            let withdrawal = withdrawals.announce((), &error!(Cancelled, "it was cancelled"));
            for link in links.iter() {
                if std::mem::take(&mut *lock(link)) {
                    has_ended.write(1);
                }
            }
            withdrawal.await_moves();
            assert_eq!(has_ended.read(), 1);
        });
    }
}
