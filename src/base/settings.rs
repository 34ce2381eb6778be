//! Environment variables, read once when an engine is created.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::error::{Result, error};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// How long a peer may make no progress.
    pub patience: Duration,
    pub connect_timeout: Duration,
    pub rpc_ports: RangeInclusive<u16>,
    /// For a peer's name that has no port.
    pub default_port: u16,
    pub rpc_max_bytes: usize,
    pub bind: Option<IpAddr>,
    pub same_host: bool,
    pub force_tcp: bool,
    pub rdma: RdmaSettings,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaSettings {
    pub cq_depth: u32,
    pub send_queue_depth: u32,
    pub slice_bytes: u32,
    /// Queue pairs offered to a stock peer, which refuses any count but its own.
    pub stock_pairs: usize,
    /// Empty allows every device.
    pub device_filter: Vec<String>,
    pub port: u8,
    pub gid_index: Option<u8>,
    pub mtu_bytes: u32,
    pub pkey_index: u16,
    pub traffic_class: u8,
    pub service_level: u8,
    pub relaxed_ordering: bool,
}

/// Looks a variable up.
struct Source<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_source(&|name| std::env::var_os(name).map(|value| value.to_string_lossy().into_owned()))
    }

    pub fn from_source(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        const DAY_SECONDS: u64 = 86_400;
        let source = Source(lookup);
        let seconds = |name, default| {
            source
                .number(name, 1..=365 * DAY_SECONDS)
                .map(|value| Duration::from_secs(value.unwrap_or(default)))
        };
        let port = |name, old_name| {
            Ok(source.number(name, 1..=u16::MAX)?.or(source.number(old_name, 1..=u16::MAX)?))
        };
        let lowest = port("MC_MIN_RPC_PORT", "MC_MIN_PRC_PORT")?.unwrap_or(15000);
        let highest = port("MC_MAX_RPC_PORT", "MC_MAX_PRC_PORT")?.unwrap_or(17000);
        if lowest > highest {
            return Err(error!(
                Invalid,
                "MC_MIN_RPC_PORT ({lowest}) is above MC_MAX_RPC_PORT ({highest}); set both"
            ));
        }
        Ok(Self {
            patience: seconds("MC_TRANSFER_TIMEOUT", 30)?,
            connect_timeout: seconds("MC_HANDSHAKE_CONNECT_TIMEOUT", 5)?,
            rpc_ports: lowest..=highest,
            default_port: source.number("MC_HANDSHAKE_PORT", 1..=u16::MAX)?.unwrap_or(12001),
            rpc_max_bytes: source.number("MC_HANDSHAKE_MAX_LENGTH", 1 << 20..=128 << 20)?.unwrap_or(1 << 20),
            bind: source.parsed("WEIR_BIND", "an IP address, such as 0.0.0.0 or ::", |text| {
                text.trim_start_matches('[').trim_end_matches(']').parse().ok()
            })?,
            same_host: source.switch("WEIR_SAME_HOST")?.unwrap_or(true),
            // As in Mooncake, any value turns it on.
            force_tcp: lookup("MC_FORCE_TCP").is_some(),
            rdma: RdmaSettings::from_source(&source)?,
        })
    }
}

impl RdmaSettings {
    fn from_source(source: &Source<'_>) -> Result<Self> {
        let cq_depth = |name| source.number(name, 1..=1 << 22);
        let gid_index = match source.number("MC_GID_INDEX", 0..=u8::MAX)? {
            // NCCL's variable is not ours to judge: -1 is its way to say "automatic".
            None => source.number("NCCL_IB_GID_INDEX", 0..=u8::MAX).unwrap_or(None),
            chosen => chosen,
        };
        let mtu_bytes = source.parsed("MC_MTU", "512, 1024, 2048 or 4096", |text| {
            text.parse().ok().filter(|bytes| [512, 1024, 2048, 4096].contains(bytes))
        })?;
        let filter = source.text("MC_TE_FILTERS").unwrap_or_default();
        Ok(Self {
            cq_depth: cq_depth("WEIR_CQ_DEPTH")?.or(cq_depth("MC_MAX_CQE_PER_CTX")?).unwrap_or(4096),
            send_queue_depth: source.number("MC_MAX_WR", 1..=1 << 16)?.unwrap_or(256),
            slice_bytes: source.number("MC_SLICE_SIZE", 1..=1 << 30)?.unwrap_or(256 << 10),
            stock_pairs: source.number("MC_NUM_QP_PER_EP", 1..=256)?.unwrap_or(2),
            device_filter: filter
                .split(',')
                .map(str::trim)
                .filter(|name| !name.is_empty())
                .map(Into::into)
                .collect(),
            port: source.number("MC_IB_PORT", 1..=u8::MAX)?.unwrap_or(1),
            gid_index,
            mtu_bytes: mtu_bytes.unwrap_or(4096),
            pkey_index: source.number("MC_PKEY_INDEX", 0..=u16::MAX)?.unwrap_or(0),
            traffic_class: source.number("MC_IB_TC", 0..=u8::MAX)?.unwrap_or(0),
            service_level: source.number("MC_IB_SL", 0..=15)?.unwrap_or(0),
            // Mooncake's 2 means "where the device has it", which is what on means here.
            relaxed_ordering: source
                .number("MC_IB_PCI_RELAXED_ORDERING", 0..=2)?
                .is_none_or(|mode| mode != 0),
        })
    }
}

impl Source<'_> {
    /// An empty value counts as unset.
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn parsed<T>(&self, name: &str, wanted: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>> {
        let check = |text: String| {
            parse(&text).ok_or_else(|| error!(Invalid, "{name} is {text:?}; set it to {wanted}"))
        };
        self.text(name).map(check).transpose()
    }

    fn number<T>(&self, name: &str, range: RangeInclusive<T>) -> Result<Option<T>>
    where
        T: std::str::FromStr + PartialOrd + std::fmt::Display,
    {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.parsed(name, &wanted, |text| text.parse().ok().filter(|value| range.contains(value)))
    }

    fn switch(&self, name: &str) -> Result<Option<bool>> {
        self.parsed(name, "on or off", |text| match text.to_ascii_lowercase().as_str() {
            "on" | "1" | "true" | "yes" | "auto" => Some(true),
            "off" | "0" | "false" | "no" => Some(false),
            _ => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Settings> {
        Settings::from_source(&|asked| (asked == name).then(|| value.to_owned()))
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        assert!(!with("WEIR_SAME_HOST", " OFF\r\n").unwrap().same_host);
        assert_eq!(with("WEIR_CQ_DEPTH", " 16 ").unwrap().rdma.cq_depth, 16);
        assert_eq!(with("WEIR_CQ_DEPTH", "").unwrap().rdma.cq_depth, 4096);
        assert_eq!(with("WEIR_BIND", "[::1]").unwrap().bind, Some("::1".parse().unwrap()));
        assert_eq!(with("MC_TE_FILTERS", "a, b,").unwrap().rdma.device_filter, ["a", "b"]);
        assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().rdma.gid_index, None);
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("WEIR_CQ_DEPTH", "0"),
            ("WEIR_SAME_HOST", "maybe"),
            ("WEIR_BIND", "eth0"),
            ("MC_TRANSFER_TIMEOUT", "1.5"),
            ("MC_MTU", "1500"),
            ("MC_MIN_RPC_PORT", "18000"),
        ] {
            assert!(with(name, value).unwrap_err().message().contains(name), "{name}");
        }
    }
}
