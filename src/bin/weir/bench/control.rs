//! What the command and its peer tell each other: lines of JSON on a socket pair, never cache bytes.
//!
//! The command sends a `Setup` and gets a `Result<Ready>`. Then each `Order` gets a `Result<()>`.

use std::ffi::CString;
use std::io::{self, BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::cache::Chore;
use super::shape::Shape;
use crate::link::Link;

#[derive(Serialize, Deserialize)]
pub struct Setup {
    pub link: Link,
    pub shape: Shape,
}

#[derive(Serialize, Deserialize)]
pub struct Ready {
    pub name: CString,
    /// Of each region.
    pub addresses: Vec<usize>,
}

#[derive(Serialize, Deserialize)]
pub enum Order {
    Perform(Chore),
    Release,
}

pub struct Control(BufReader<UnixStream>);

impl Control {
    pub fn new(socket: UnixStream) -> Self {
        Self(BufReader::new(socket))
    }

    pub fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.0.get_mut().write_all((serde_json::to_string(message)? + "\n").as_bytes())
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        Ok(serde_json::from_str(&line)?)
    }
}
