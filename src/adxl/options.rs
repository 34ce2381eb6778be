//! The options of `Initialize`. Unknown keys are ignored.

use std::collections::HashMap;

use crate::base::error::{Result, error};
use crate::base::settings::Settings;

/// By HIXL's keys, which are ADXL's without the prefix.
#[derive(Default)]
pub struct Options(HashMap<String, String>);

impl Options {
    pub fn set(&mut self, key: &str, value: &str) {
        self.0.insert(key.strip_prefix("adxl.").unwrap_or(key).to_owned(), value.trim().to_owned());
    }

    fn get(&self, key: &str) -> Option<&str> {
        self.0.get(key).map(String::as_str).filter(|value| !value.is_empty())
    }

    pub(super) fn auto_connects(&self) -> bool {
        self.get("AutoConnect") == Some("1")
    }

    /// The caller abandons every request to a peer once one has failed.
    pub(super) fn fail_together(&self) -> bool {
        self.get("weir.FailTogether") == Some("1")
    }

    fn number(&self, key: &str, highest: u8, variables: &str) -> Result<Option<u8>> {
        let parse = |text: &str| {
            text.parse().ok().filter(|&value| value <= highest).ok_or_else(|| {
                error!(
                    Invalid,
                    "{key} is {text:?}; set it ({variables}) to a whole number from 0 to {highest}"
                )
            })
        };
        self.get(key).map(parse).transpose()
    }

    /// The settings of an engine that serves these options.
    pub(super) fn apply_to(&self, mut settings: Settings) -> Result<Settings> {
        if let Some(pool) = self.get("BufferPool").filter(|&pool| pool != "0:0") {
            return Err(error!(
                Invalid,
                "adxl.BufferPool is {pool:?}, so host memory would go unregistered, and Weir lets peers reach \
                 only registered memory; unset ASCEND_BUFFER_POOL or set it to 0:0, as Weir stages by itself"
            ));
        }
        let nic = &mut settings.rdma.nic;
        nic.traffic_class = self
            .number("RdmaTrafficClass", u8::MAX, "ASCEND_RDMA_TC or HCCL_RDMA_TC")?
            .unwrap_or(nic.traffic_class);
        nic.service_level = self
            .number("RdmaServiceLevel", 15, "ASCEND_RDMA_SL or HCCL_RDMA_SL")?
            .unwrap_or(nic.service_level);
        settings.exact_port = true;
        Ok(settings)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn applied(pairs: &[(&str, &str)]) -> Result<Settings> {
        let mut options = Options::default();
        pairs.iter().for_each(|(key, value)| options.set(key, value));
        options.apply_to(Settings::from_source(&|name| (name == "MC_IB_SL").then(|| "2".into())).unwrap())
    }

    #[test]
    fn rdma_options_reach_the_nics_under_either_spelling() {
        let nic = applied(&[("adxl.RdmaTrafficClass", "132"), ("Unknown", "x")]).unwrap().rdma.nic;
        assert_eq!((nic.traffic_class, nic.service_level), (132, 2));
        assert_eq!(applied(&[("RdmaServiceLevel", " 4")]).unwrap().rdma.nic.service_level, 4);
    }

    #[test]
    fn a_bad_option_names_the_variable_behind_it() {
        assert!(applied(&[("adxl.BufferPool", "0:0")]).is_ok());
        for (key, value, variable) in [
            ("adxl.BufferPool", "4:8", "ASCEND_BUFFER_POOL"),
            ("adxl.RdmaTrafficClass", "256", "HCCL_RDMA_TC"),
            ("RdmaServiceLevel", "16", "HCCL_RDMA_SL"),
        ] {
            assert!(applied(&[(key, value)]).unwrap_err().message().contains(variable), "{key}");
        }
    }
}
