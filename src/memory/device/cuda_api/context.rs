//! A GPU's primary context.

use std::ffi::c_int;

use super::driver::{CAPTURE_MODE_RELAXED, Driver, Handle};
use crate::base::error::Result;

/// It reaches the memory of any context, and stays until this is dropped.
pub struct Context {
    pub driver: &'static Driver,
    /// As a location, such as `cuda:0`.
    pub name: String,
    pub device: c_int,
    pub handle: Handle,
}

impl Context {
    pub fn retain(driver: &'static Driver, ordinal: c_int) -> Result<Self> {
        let (mut device, mut handle) = (0, 0);
        // SAFETY: the results outlive the calls.
        unsafe {
            driver.check("cuDeviceGet", (driver.cuDeviceGet)(&mut device, ordinal))?;
            driver
                .check("cuDevicePrimaryCtxRetain", (driver.cuDevicePrimaryCtxRetain)(&mut handle, device))?;
        }
        Ok(Self { driver, name: format!("cuda:{ordinal}"), device, handle })
    }

    /// Makes it the calling thread's for the time of `work`.
    pub fn enter<T>(&self, work: impl FnOnce(&Driver) -> Result<T>) -> Result<T> {
        let (driver, mut mode) = (self.driver, CAPTURE_MODE_RELAXED);
        // SAFETY: the context is retained, and the thread gets its own context and mode back.
        let result = unsafe {
            driver.check("cuCtxPushCurrent", (driver.cuCtxPushCurrent_v2)(self.handle)).and_then(|()| {
                // In the default mode, waiting for a stream spoils a graph that another thread is capturing.
                (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                let result = work(driver);
                (driver.cuThreadExchangeStreamCaptureMode)(&mut mode);
                (driver.cuCtxPopCurrent_v2)(&mut 0);
                result
            })
        };
        result.map_err(|why| why.context(&self.name))
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: the context was retained once.
        unsafe { (self.driver.cuDevicePrimaryCtxRelease_v2)(self.device) };
    }
}
