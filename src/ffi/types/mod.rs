//! Each header's plain types and constants, which both faces and their helpers use.

pub mod mooncake;
pub mod weir;
