//! A failure, with the vendor's own status where it has one.

use crate::base::error::Error;

pub type Outcome<T = ()> = Result<T, Failure>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    pub why: Error,
    /// Reaches the caller unchanged.
    pub vendor_status: Option<u32>,
}

impl From<Error> for Failure {
    fn from(why: Error) -> Self {
        Self { why, vendor_status: None }
    }
}

impl Failure {
    #[must_use]
    pub fn context(self, context: impl std::fmt::Display) -> Self {
        Self { why: self.why.context(context), ..self }
    }
}
