//! One open port, which its completion queues and MRs are made from.

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, Mutex};

use super::abi::DeviceAttr;
use super::context::Context;
use super::port;
use crate::base::error::Result;
use crate::link::rdma::nic::{NicInfo, NicOptions};

#[derive(Clone)]
pub struct Device {
    pub context: Arc<Context>,
    pub info: NicInfo,
    /// The same as of the last review, for all copies. Queue pairs connect from this address.
    pub latest: Arc<Mutex<NicInfo>>,
    pub options: NicOptions,
    pub limits: DeviceAttr,
    /// Whether a completion queue is open that has the context's events to itself.
    pub queues_open: Arc<AtomicBool>,
}

impl Device {
    pub fn open(name: &str, options: &NicOptions) -> Result<Self> {
        let context = Arc::new(Context::open(name)?);
        let limits = context.limits()?;
        let info = port::describe(&context, &limits, options, None)?;
        Ok(Self {
            context,
            latest: Arc::new(info.clone().into()),
            info,
            options: options.clone(),
            limits,
            queues_open: Arc::default(),
        })
    }
}
