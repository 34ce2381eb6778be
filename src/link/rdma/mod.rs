//! One-sided READ and WRITE over reliable-connected queue pairs.

pub mod nic;
pub mod verbs;
