//! What the command and its peer tell each other: JSON, never cache bytes.
//!
//! The command sends a `Setup` and gets a `Result<Ready>`. Then each `Order` gets a `Result<()>`.

use std::ffi::CString;

use serde::{Deserialize, Serialize};

use super::cache::Chore;
use super::shape::Shape;
use crate::tool::allocation::Location;
use crate::tool::control::Control;
use crate::tool::failure::Result;
use crate::tool::link::Link;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub link: Link,
    pub shape: Shape,
    /// Of the peer's cache.
    #[serde(default)]
    pub memory: Location,
}

#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub name: CString,
    /// Of each region.
    pub addresses: Vec<usize>,
    #[serde(default)]
    pub memory: Location,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Perform(Chore),
    Release,
}

impl Order {
    pub fn give(&self, peer: &mut dyn Control) -> Result<()> {
        peer.send(self).and_then(|()| peer.answer())
    }
}
