//! Messages, whatever carries them.

use std::ffi::CString;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::tool::failure::{Failure, Result, failure};

pub fn unreadable(why: serde_json::Error) -> Failure {
    failure!(Failed, "the other end sent what this release cannot read ({why}); run the same one on both")
}

pub fn parse<T: DeserializeOwned>(json: &str) -> Result<T> {
    serde_json::from_str(json).map_err(unreadable)
}

/// One end of the conversation: a socket to a process on this host, or notices to another host.
pub trait Control {
    fn send_text(&mut self, json: &str) -> Result<()>;
    fn receive_text(&mut self) -> Result<String>;

    /// The name by which the other end's engine is already open, which may not be the one that it gives itself.
    fn dialled_name(&self) -> Option<CString> {
        None
    }

    /// If the other end has died, that explains a failure better than its symptom does.
    fn death(&mut self) -> Option<Failure> {
        None
    }
}

impl dyn Control + '_ {
    pub fn send(&mut self, message: &impl Serialize) -> Result<()> {
        self.send_text(&serde_json::to_string(message).expect("messages have only string keys"))
    }

    pub fn receive<T: DeserializeOwned>(&mut self) -> Result<T> {
        parse(&self.receive_text()?)
    }

    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T> {
        self.receive::<Result<T>>()?.map_err(|failure| failure.context("in the peer"))
    }
}
