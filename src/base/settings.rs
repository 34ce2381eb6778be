//! Environment variables, read once when an engine is created.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::time::Duration;

use log::LevelFilter;

use super::error::{Result, error};
use super::key::Key;
use super::name::Name;
use super::ranges::Ranges;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// How long a peer may make no progress.
    pub patience: Duration,
    pub connect_timeout: Duration,
    pub rpc_ports: RangeInclusive<u16>,
    /// For a peer's name that has no port.
    pub default_port: u16,
    /// Fail if the port in the name is taken. No variable sets it.
    pub exact_port: bool,
    pub rpc_max_bytes: usize,
    pub bind: Option<IpAddr>,
    /// The addresses that peers may have.
    pub allow: Option<Ranges>,
    /// What peers must prove that they hold.
    pub key: Option<Key>,
    pub same_host: bool,
    /// Workers for streams in each direction, and so the most streams to one peer.
    pub lanes: usize,
    pub force_tcp: bool,
    pub force_rdma: bool,
    /// Answer for a peer's buffers from its last descriptor.
    pub keep_descriptions: bool,
    /// Speak only version 1 of Mooncake's TCP protocol to stock targets.
    pub stock_v1: bool,
    /// At once to a stock target that takes one request on each.
    pub stock_connections: usize,
    /// Descriptors that guard mode lets into the vendor's library at once.
    pub guard_credits: u32,
    /// The most pinned memory that device bytes pass through.
    pub staging_bytes: usize,
    /// The first of these that is free serves metrics.
    pub metrics_ports: Option<RangeInclusive<u16>>,
    /// How often figures go to the log.
    pub metrics_log_interval: Option<Duration>,
    pub store: StoreSettings,
    pub rdma: RdmaSettings,
}

/// These matter only with a metadata store.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StoreSettings {
    pub cluster: Option<String>,
    pub advertised_host: Option<Name>,
    /// Advertise the host and port in the engine's name.
    pub legacy_binding: bool,
    pub ipv6: bool,
    pub redis_username: Option<String>,
    pub redis_password: Option<Secret>,
    pub redis_database: Option<u32>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("***")
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RdmaSettings {
    pub cq_depth: u32,
    pub send_queue_depth: u32,
    pub slice_bytes: u32,
    /// A larger region is pinned in parts.
    pub pin_max_bytes: u64,
    /// Queue pairs offered to a stock peer, which refuses any count but its own.
    pub stock_pairs: usize,
    /// Empty allows every device.
    pub device_filter: Vec<String>,
    /// A file with the topology to use when `installTransport` is given none.
    pub topology_file: Option<String>,
    pub nic: NicOptions,
}

/// The operator's choices that apply to every NIC.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NicOptions {
    /// `MC_IB_PORT`.
    pub port: u8,
    /// `MC_GID_INDEX`; `None` picks the best GID.
    pub gid_index: Option<u8>,
    /// `MC_MTU`: an upper bound on the port's active MTU.
    pub mtu_bytes: u32,
    /// `MC_PKEY_INDEX`.
    pub pkey_index: u16,
    /// `MC_IB_TC`.
    pub traffic_class: u8,
    /// `MC_IB_SL`.
    pub service_level: u8,
    /// `MC_IB_PCI_RELAXED_ORDERING`.
    pub relaxed_ordering: bool,
}

/// A host runs an engine for each of its eight accelerators.
const CORES_PER_LANE: usize = 8;

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// Looks a variable up.
struct Source<'a>(&'a dyn Fn(&str) -> Option<String>);

fn environment(name: &str) -> Option<String> {
    std::env::var_os(name).map(|value| value.to_string_lossy().into_owned())
}

/// `WEIR_LOG`, else Mooncake's variable, else warnings, with information too for `MC_TE_METRIC`.
pub fn log_level() -> Result<LevelFilter> {
    Source(&environment).log_level()
}

/// The library that guard mode hands the work to.
pub fn adxl_vendor() -> Option<String> {
    Source(&environment).text("WEIR_ADXL_VENDOR")
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        Self::from_source(&environment)
    }

    pub fn from_source(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        const DAY_SECONDS: u64 = 86_400;
        let source = Source(lookup);
        source.log_level()?;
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
        let connections = |name| source.number(name, 1..=1024);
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
            exact_port: false,
            rpc_max_bytes: source.number("MC_HANDSHAKE_MAX_LENGTH", 1 << 20..=128 << 20)?.unwrap_or(1 << 20),
            bind: source.parsed("WEIR_BIND", "an IP address, such as 0.0.0.0 or ::", |text| {
                text.trim_start_matches('[').trim_end_matches(']').parse().ok()
            })?,
            // Empty is an error for these two, so that a slip in a script cannot leave an engine open.
            allow: lookup("WEIR_ALLOW").map(|text| Ranges::parse(&text)).transpose()?,
            key: source
                .is_set("WEIR_KEY_FILE")
                .then(|| Key::load(&source.text("WEIR_KEY_FILE").unwrap_or_default()))
                .transpose()?,
            same_host: source.switch("WEIR_SAME_HOST")?.unwrap_or(true),
            lanes: source
                .number("WEIR_LANES", 1..=32)?
                .unwrap_or_else(|| (cores() / CORES_PER_LANE).clamp(1, 16)),
            force_tcp: source.is_set("MC_FORCE_TCP"),
            force_rdma: source.is_set("MC_FORCE_HCA"),
            keep_descriptions: !source.is_set("MC_DISABLE_METACACHE"),
            stock_v1: source.number("MC_TCP_PROTO", 1..=2)? == Some(1),
            stock_connections: connections("MC_TCP_LANES_PER_PEER")?
                .or(connections("MC_TCP_MAX_CONNECTIONS_PER_PEER")?)
                .unwrap_or(16),
            guard_credits: source.number("WEIR_ADXL_CREDITS", 1..=1 << 20)?.unwrap_or(1024),
            staging_bytes: source.number("WEIR_STAGING_MIB", 2..=1 << 14)?.unwrap_or(64) << 20,
            metrics_ports: source.parsed(
                "WEIR_METRICS_PORT",
                "a port, or a range such as 9400-9407",
                |text| {
                    let (first, last) = text.split_once('-').unwrap_or((text, text));
                    let ports = first.trim().parse().ok()?..=last.trim().parse().ok()?;
                    Some(ports).filter(|ports| !ports.is_empty() && !ports.contains(&0))
                },
            )?,
            metrics_log_interval: Some(seconds("MC_TE_METRIC_INTERVAL_SECONDS", 5))
                .filter(|_| source.logs_metrics())
                .transpose()?,
            store: StoreSettings::from_source(&source)?,
            rdma: RdmaSettings::from_source(&source)?,
        })
    }
}

impl StoreSettings {
    fn from_source(source: &Source<'_>) -> Result<Self> {
        // Spaces may be a part of a password, but the end of a line from an editor is not.
        let password =
            source.0("MC_REDIS_PASSWORD").map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
        Ok(Self {
            cluster: source.text("MC_METADATA_CLUSTER_ID"),
            advertised_host: source.parsed(
                "MC_TCP_BIND_ADDRESS",
                "an address or a host name, with no port",
                |text| Name::parse_host(text).ok(),
            )?,
            legacy_binding: source.is_set("MC_LEGACY_RPC_PORT_BINDING"),
            ipv6: source.is_set("MC_USE_IPV6"),
            redis_username: source.text("MC_REDIS_USERNAME"),
            redis_password: password.filter(|password| !password.is_empty()).map(Secret),
            redis_database: source.number("MC_REDIS_DB_INDEX", 0..=u32::MAX)?,
        })
    }
}

impl RdmaSettings {
    fn from_source(source: &Source<'_>) -> Result<Self> {
        let cq_depth = |name| source.number(name, 1..=1 << 22);
        let gid_index = match source.number_or_auto("MC_GID_INDEX", u8::MAX)? {
            // NCCL's variable is not ours to judge.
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
            pin_max_bytes: source.number("MC_MAX_MR_SIZE", 4096..=u64::MAX)?.unwrap_or(u64::MAX),
            stock_pairs: source.number("MC_NUM_QP_PER_EP", 1..=256)?.unwrap_or(2),
            device_filter: filter
                .split(',')
                .map(str::trim)
                .filter(|name| !name.is_empty())
                .map(Into::into)
                .collect(),
            topology_file: source.text("MC_CUSTOM_TOPO_JSON"),
            nic: NicOptions {
                port: source.number("MC_IB_PORT", 1..=u8::MAX)?.unwrap_or(1),
                gid_index,
                mtu_bytes: mtu_bytes.unwrap_or(4096),
                pkey_index: source.number("MC_PKEY_INDEX", 0..=u16::MAX)?.unwrap_or(0),
                traffic_class: source.number_or_auto("MC_IB_TC", u8::MAX)?.unwrap_or(0),
                service_level: source.number_or_auto("MC_IB_SL", 15)?.unwrap_or(0),
                // Mooncake's 2 means "where the device has it", which is what on means here.
                relaxed_ordering: source
                    .number("MC_IB_PCI_RELAXED_ORDERING", 0..=2)?
                    .is_none_or(|mode| mode != 0),
            },
        })
    }
}

impl Source<'_> {
    /// As in Mooncake, any value turns such a variable on.
    fn is_set(&self, name: &str) -> bool {
        self.0(name).is_some()
    }

    /// An empty value counts as unset. An env file often leaves a byte-order mark, quotes or a line end on one.
    fn text(&self, name: &str) -> Option<String> {
        let value = self.0(name)?;
        let value = value.trim_start_matches('\u{feff}').trim();
        let unquoted = ['"', '\''].iter().find_map(|&quote| value.strip_prefix(quote)?.strip_suffix(quote));
        Some(unquoted.unwrap_or(value).trim().to_owned()).filter(|value| !value.is_empty())
    }

    /// -1 leaves the choice to Weir.
    fn number_or_auto(&self, name: &str, highest: u8) -> Result<Option<u8>> {
        if self.text(name).is_some_and(|text| text == "-1") {
            Ok(None)
        } else {
            self.number(name, 0..=highest)
        }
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

    fn log_level(&self) -> Result<LevelFilter> {
        let level = |name| {
            let parse = |text: &str| text.to_ascii_lowercase().replace("warning", "warn").parse().ok();
            self.parsed(name, "off, error, warning, info, debug or trace", parse)
        };
        let default = if self.logs_metrics() { LevelFilter::Info } else { LevelFilter::Warn };
        Ok(level("WEIR_LOG")?.or(level("MC_LOG_LEVEL")?).unwrap_or(default))
    }

    /// As in Mooncake, any value that does not mean on means off.
    fn logs_metrics(&self) -> bool {
        self.switch("MC_TE_METRIC") == Ok(Some(true))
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
        assert_eq!(with("NCCL_IB_GID_INDEX", "-1").unwrap().rdma.nic.gid_index, None);
    }

    #[test]
    fn what_an_env_file_leaves_on_a_value_is_dropped() {
        assert_eq!(with("MC_GID_INDEX", "\u{feff}\"3\"\r").unwrap().rdma.nic.gid_index, Some(3));
        assert_eq!(with("MC_IB_TC", "-1").unwrap().rdma.nic.traffic_class, 0);
        assert_eq!(with("MC_METADATA_CLUSTER_ID", "'East' ").unwrap().store.cluster.unwrap(), "East");
        assert_eq!(
            with("MC_TCP_BIND_ADDRESS", "[::1]\n").unwrap().store.advertised_host.unwrap().host,
            "::1"
        );
        assert!(with("MC_FORCE_TCP", "0").unwrap().force_tcp);
        let settings = with("MC_REDIS_PASSWORD", " hunter2 \r\n").unwrap();
        assert!(!format!("{settings:?}").contains("hunter2"));
        assert_eq!(settings.store.redis_password.unwrap().0, " hunter2 ");
    }

    #[test]
    fn every_variable_that_is_read_is_in_the_manual() {
        let manual = include_str!("../../docs/settings.md");
        let check = |name: &str| {
            assert!(manual.contains(&format!("`{name}`")), "{name}");
            None
        };
        Settings::from_source(&check).unwrap();
    }

    #[test]
    fn a_bad_value_names_its_variable() {
        for (name, value) in [
            ("WEIR_CQ_DEPTH", "0"),
            ("WEIR_SAME_HOST", "maybe"),
            ("WEIR_BIND", "eth0"),
            ("MC_TRANSFER_TIMEOUT", "1.5"),
            ("MC_MTU", "1500"),
            ("WEIR_METRICS_PORT", "9407-9400"),
            ("WEIR_METRICS_PORT", "0"),
            ("MC_LOG_LEVEL", "loud"),
            ("MC_TCP_BIND_ADDRESS", "a:80"),
            ("MC_REDIS_DB_INDEX", "one"),
            ("MC_TCP_PROTO", "3"),
            ("MC_MIN_RPC_PORT", "18000"),
        ] {
            assert!(with(name, value).unwrap_err().message().contains(name), "{name}");
        }
    }
}
