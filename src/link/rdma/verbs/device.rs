//! One open port, which its completion queues and MRs are made from.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use super::abi::DeviceAttr;
use super::context::Context;
use super::port;
use crate::base::error::Result;
use crate::link::rdma::nic::{NicInfo, NicOptions};

#[derive(Clone)]
pub struct Device {
    pub context: Arc<Context>,
    pub info: NicInfo,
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
        Ok(Self { context, info, options: options.clone(), limits, queues_open: Arc::default() })
    }
}
