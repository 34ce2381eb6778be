//! The work that links carry: jobs, their pieces, and what the pieces of one job share.

mod by_region;
mod definition;
#[cfg(test)]
mod models;
mod outcomes;
mod pieces;
mod remote_binding;
mod selection;
mod shared_horizon;
mod withdrawals;

pub use definition::{COPY_TIME, Descriptor, Job, Queued, Routing, SPARE_DESCRIPTORS, Selection};
pub use outcomes::{HoldId, Outcomes, Withheld};
pub use pieces::{Sorting, split};
pub use remote_binding::{ClaimId, Conflict, RemoteBinding};

pub use shared_horizon::{Clearance, HorizonShare, SharedHorizon, UnsealedLead};

use crate::base::sync;

pub type Withdrawals = withdrawals::Withdrawals<Selection>;
