//! The CUDA driver and Ascend's ACL: whether each loads and has what Weir calls.

use std::path::Path;

use crate::memory::{ACL, CUDA};

use crate::tool::finding::{Finding, Level};

fn exists(path: &str) -> bool {
    Path::new(path).exists()
}

pub fn has_peermem() -> bool {
    exists("/sys/module/nvidia_peermem") || exists("/sys/module/nv_peer_mem")
}

pub fn check(has_nics: bool) -> Vec<Finding> {
    let findings: Vec<_> = cuda(has_nics).into_iter().chain(ascend()).collect();
    if findings.is_empty() {
        vec![Finding::ok("devices", "no CUDA or Ascend runtime: host memory only")]
    } else {
        findings
    }
}

/// `None` if there is neither the library nor a device that needs it.
fn unusable(subject: &str, why: &str, has_device: bool, fix: &str) -> Option<Finding> {
    let is_absent =
        why.starts_with("lib") && why.contains("cannot open shared object") && why.contains(subject);
    (has_device || !is_absent)
        .then(|| Finding::new(Level::Fail, subject, format!("device memory cannot be used: {why}"), fix))
}

fn cuda(has_nics: bool) -> Vec<Finding> {
    let driver = match CUDA.load() {
        Ok(driver) => driver,
        Err(why) => {
            let fix = "install a current NVIDIA driver; start a container with `--gpus all`";
            return unusable("cuda", &why, exists("/dev/nvidiactl"), fix).into_iter().collect();
        }
    };
    let mut findings = vec![Finding::ok("cuda", "libcuda.so.1 has every call that Weir needs")];
    if driver.cuMemcpyBatchAsync.is_none() && driver.cuMemcpyBatchAsync_v2.is_none() {
        let found = "it has no batched copy, so staging copies blocks one by one";
        findings.push(Finding::new(Level::Note, "cuda", found, "install a driver for CUDA 12.8 or later"));
    }
    if has_nics && !has_peermem() {
        let (level, found) = match driver.cuMemGetHandleForAddressRange {
            Some(_) => (Level::Note, "a NIC reaches GPU memory only if the driver exports it as a dmabuf"),
            None => (Level::Warn, "no NIC can reach GPU memory, so it is staged through the host"),
        };
        findings.push(Finding::new(
            level,
            "cuda",
            found,
            "`modprobe nvidia-peermem`, or use NVIDIA's open kernel modules",
        ));
    }
    findings.extend(super::gpus::check());
    findings
}

fn ascend() -> Vec<Finding> {
    match ACL.load() {
        Ok(acl) => {
            let slow = acl.aclrtMemcpyBatch.is_none().then(|| {
                let found = "it has no aclrtMemcpyBatch, so staging copies blocks one by one";
                Finding::new(Level::Note, "ascend", found, "install a later CANN")
            });
            [Finding::ok("ascend", "libascendcl.so has every call that Weir needs")]
                .into_iter()
                .chain(slow)
                .collect()
        }
        Err(why) => {
            let fix = "source the set_env.sh of a current CANN, so that LD_LIBRARY_PATH has its and the driver's libraries";
            unusable("ascend", &why, exists("/dev/davinci_manager"), fix).into_iter().collect()
        }
    }
}
