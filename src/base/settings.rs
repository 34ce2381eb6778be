//! Environment variables, read once when an engine is created.
//!
//! A bad value of a `WEIR_*` variable is an error. One of an `MC_*` variable never is, as Mooncake starts with it.

use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::allow::Allow;
use super::error::{Result, error};
use super::key::KeyFile;
pub use super::log_level::log_level;
use super::log_level::{level_of_log, logs_metrics};
use super::logging;
use super::name::Name;
use super::nic_filter::NicFilter;

pub use super::variables::PassedOver;
use super::variables::{Otherwise, Source, environment, leading_digits, on_or_off, whole_number, within};

pub const DEFAULT_RPC_PORTS: RangeInclusive<u16> = 15000..=17000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Settings {
    /// How long a peer may make no progress.
    pub timeout: Duration,
    pub connect_timeout: Duration,
    pub rpc_ports: RangeInclusive<u16>,
    /// For a peer's name that has no port.
    pub default_port: u16,
    /// Fail if the port in the name is taken. No variable sets it.
    pub exact_port: bool,
    pub rpc_max_bytes: usize,
    pub bind: Option<IpAddr>,
    /// Who may call, beside this user on this host and the hosts that are dialled.
    pub allow: Option<Allow>,
    /// What peers must prove that they hold.
    pub key: Option<KeyFile>,
    /// How long a key holds after its file has been given another.
    pub key_overlap: Duration,
    /// Payload stays off RDMA, which cannot be encrypted.
    pub encrypts_all: bool,
    pub same_host: bool,
    pub named_socket_directory: Option<PathBuf>,
    /// Workers for streams in each direction, and so the most streams to one peer.
    pub lanes: usize,
    /// The most streams to a peer with a long round trip.
    pub far_lanes: usize,
    /// Compare both ends of each descriptor once it has moved.
    pub verify: bool,
    pub force_tcp: bool,
    pub force_rdma: bool,
    /// Answer for a peer's buffers from its last metadata.
    pub keep_descriptions: bool,
    /// Speak only version 1 of Mooncake's TCP protocol to stock targets.
    pub stock_v1: bool,
    /// At once to a stock target that takes one request on each.
    pub stock_connections: usize,
    /// Descriptors that guard mode lets into the vendor's library at once.
    pub guard_credits: u32,
    /// The most pinned memory that device bytes pass through.
    pub staging_bytes: usize,
    /// Staged copies wait for the work on their GPU's default stream.
    pub waits_for_default_stream: bool,
    pub gpu_kernel: KernelUse,
    pub gpu_ring: KernelUse,
    /// Peers on this host get shared memory even beside RDMA.
    pub intranode_nvlink: bool,
    /// The first of these that is free serves metrics.
    pub metrics_ports: Option<RangeInclusive<u16>>,
    /// How often figures go to the log.
    pub metrics_log_interval: Option<Duration>,
    pub store: StoreSettings,
    pub rdma: RdmaSettings,
    pub passed_over: Vec<PassedOver>,
}

/// When a GPU's copies go through Weir's kernel. They never do if it has copied wrong bytes in its trial.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelUse {
    Off,
    /// Where it was faster in its trial.
    Auto,
    On,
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
    /// Reads of pieces up to this size are packed, and writes of smaller ones.
    pub pack_bytes: u32,
    /// A larger region is registered as several MRs.
    pub pin_max_bytes: u64,
    /// A region of this size or more is pinned on all NICs at once.
    pub parallel_pin_min_bytes: u64,
    /// Device memory is offered to a NIC by its address first, and not as a dma-buf.
    pub prefers_peermem: bool,
    /// A NIC sends to its namesake at the peer, even if the peer's memory prefers another.
    pub keeps_to_rails: bool,
    /// The queue pairs that carry a path's data. A stock peer refuses any count but its own.
    pub data_qps: usize,
    pub device_filter: NicFilter,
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
    /// `MC_MLX5_QP_LAG_PORT_BALANCE`.
    pub balances_bond: bool,
    /// `MLX5_SINGLE_THREADED`, with which libmlx5 takes no locks.
    pub is_single_threaded: bool,
    /// `MC_MLX5_QP_UDP_SPORTS`; with none, the driver chooses.
    pub udp_source_ports: Vec<u16>,
}

/// A host runs an engine for each of its eight accelerators.
const CORES_PER_LANE: usize = 8;
/// By default a socket has only 4 MiB in flight, which one core sends in a millisecond.
const FAR_LANES_MIN: usize = 4;

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, usize::from)
}

/// The library that guard mode hands the work to.
pub fn adxl_vendor() -> Option<String> {
    Source::new(&environment).text("WEIR_ADXL_VENDOR")
}

const SECONDS: RangeInclusive<u64> = 1..=365 * 86_400;

fn timeout(source: &Source<'_>) -> Duration {
    // Mooncake reads what is no number as 0, and raises all to 5.
    let salvage = |text: &str| {
        // Through a float, so that a number too large for any integer still means "as long as possible".
        let seconds = leading_digits(text).parse::<f64>().unwrap_or(0.0) as u64;
        Some(seconds.clamp(5, *SECONDS.end()))
    };
    let parse = |text: &str| within(text, &SECONDS);
    Duration::from_secs(
        source.lenient("MC_TRANSFER_TIMEOUT", &whole_number(&SECONDS), "", parse, salvage).unwrap_or(30),
    )
}

fn encrypts_all(source: &Source<'_>) -> Result<bool> {
    let choice = source.parsed("WEIR_ENCRYPT", "tcp or all", |text| {
        ["tcp", "all"].into_iter().find(|word| text.eq_ignore_ascii_case(word))
    })?;
    if choice.is_some() && !source.is_set("WEIR_KEY_FILE") {
        return Err(error!(
            Invalid,
            "WEIR_ENCRYPT needs a key; set WEIR_KEY_FILE to a file from `weir keygen`"
        ));
    }
    Ok(choice == Some("all"))
}

fn gpu_use(source: &Source<'_>, name: &str) -> Result<KernelUse> {
    let choice = source.parsed(name, "auto, on or off", |text| match on_or_off(text)? {
        _ if text.eq_ignore_ascii_case("auto") => Some(KernelUse::Auto),
        true => Some(KernelUse::On),
        false => Some(KernelUse::Off),
    })?;
    Ok(choice.unwrap_or(KernelUse::Auto))
}

/// As in Mooncake, a fault in either end gives the whole default range.
fn rpc_ports(source: &Source<'_>) -> RangeInclusive<u16> {
    let (first, last) = DEFAULT_RPC_PORTS.into_inner();
    let instead = format!("the ports {first} to {last}");
    let read = |name, default| match source.text(name) {
        Some(_) => source.lenient_number(name, 1024..=u16::MAX, Otherwise::LeadingDigits, &instead),
        None => Some(default),
    };
    let low = source.spelling("MC_MIN_RPC_PORT", "MC_MIN_PRC_PORT");
    let high = source.spelling("MC_MAX_RPC_PORT", "MC_MAX_PRC_PORT");
    let Some((lowest, highest)) = read(low, first).zip(read(high, last)) else { return DEFAULT_RPC_PORTS };
    if lowest <= highest {
        return lowest..=highest;
    } else if source.is_set(low) {
        source.pass_over(low, instead, &format!("at most {highest}, or raise MC_MAX_RPC_PORT"));
    } else {
        source.pass_over(high, instead, &format!("at least {lowest}, or lower MC_MIN_RPC_PORT"));
    }
    DEFAULT_RPC_PORTS
}

impl Settings {
    /// Where engines in different network namespaces of this host meet.
    pub fn socket_directory(&self) -> &Path {
        self.named_socket_directory.as_deref().unwrap_or("/dev/shm".as_ref())
    }

    /// Warns, once in a process, of each value that it passes over.
    pub fn from_environment() -> Result<Self> {
        let settings = Self::from_source(&environment)?;
        settings.passed_over.iter().for_each(|value| logging::warn_once(&value.sentence));
        Ok(settings)
    }

    pub fn from_source(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        use Otherwise::{Default, LeadingDigits};
        let source = Source::new(lookup);
        level_of_log(&source)?;
        let seconds = |name| Duration::from_secs(source.number_or(name, SECONDS, LeadingDigits, 5));
        let connections = source.spelling("MC_TCP_LANES_PER_PEER", "MC_TCP_MAX_CONNECTIONS_PER_PEER");
        let asked_lanes = source.number("WEIR_LANES", 1..=32)?;
        let lanes = |least| asked_lanes.unwrap_or_else(|| (cores() / CORES_PER_LANE).clamp(least, 16));
        Ok(Self {
            timeout: timeout(&source),
            connect_timeout: seconds("MC_HANDSHAKE_CONNECT_TIMEOUT"),
            rpc_ports: rpc_ports(&source),
            default_port: source.number_or("MC_HANDSHAKE_PORT", 1..=u16::MAX, LeadingDigits, 12001),
            exact_port: false,
            rpc_max_bytes: source.number_or("MC_HANDSHAKE_MAX_LENGTH", 1 << 20..=128 << 20, Default, 1 << 20),
            bind: source.parsed("WEIR_BIND", "an IP address, such as 0.0.0.0 or ::", |text| {
                text.trim_start_matches('[').trim_end_matches(']').parse().ok()
            })?,
            // Empty is an error for these two, so that a slip in a script shows at once.
            allow: lookup("WEIR_ALLOW").map(|text| Allow::parse(&text)).transpose()?,
            key: source
                .is_set("WEIR_KEY_FILE")
                .then(|| KeyFile::load(&source.text("WEIR_KEY_FILE").unwrap_or_default()))
                .transpose()?,
            key_overlap: Duration::from_secs(
                source.number("WEIR_KEY_OVERLAP", 0..=30 * 86_400)?.unwrap_or(600),
            ),
            encrypts_all: encrypts_all(&source)?,
            same_host: source.switch("WEIR_SAME_HOST")?.unwrap_or(true),
            named_socket_directory: source.parsed("WEIR_SOCKET_DIR", "an absolute path", |text| {
                text.starts_with('/').then(|| text.into())
            })?,
            lanes: lanes(1),
            far_lanes: lanes(FAR_LANES_MIN),
            verify: source.switch("WEIR_VERIFY")?.unwrap_or(false),
            force_tcp: source.is_set("MC_FORCE_TCP"),
            force_rdma: source.is_set("MC_FORCE_HCA"),
            keep_descriptions: !source.is_set("MC_DISABLE_METACACHE"),
            stock_v1: source.number_or("MC_TCP_PROTO", 1..=2, Default, 2) == 1,
            stock_connections: source.number_or(connections, 1..=1024, Default, 16),
            guard_credits: source.number("WEIR_ADXL_CREDITS", 1..=1 << 20)?.unwrap_or(1024),
            staging_bytes: source.number("WEIR_STAGING_MIB", 2..=1 << 14)?.unwrap_or(64) << 20,
            waits_for_default_stream: source.switch("WEIR_DEFAULT_STREAM_WAIT")?.unwrap_or(true),
            gpu_kernel: gpu_use(&source, "WEIR_GPU_KERNEL")?,
            gpu_ring: gpu_use(&source, "WEIR_GPU_RING")?,
            intranode_nvlink: source.is_set("MC_INTRANODE_NVLINK"),
            metrics_ports: source.parsed(
                "WEIR_METRICS_PORT",
                "a port, or a range such as 9400-9407",
                parse_ports,
            )?,
            metrics_log_interval: Some(seconds("MC_TE_METRIC_INTERVAL_SECONDS"))
                .filter(|_| logs_metrics(&source)),
            store: StoreSettings::from_source(&source),
            rdma: RdmaSettings::from_source(&source)?,
            passed_over: source.passed_over.take(),
        })
    }
}

/// A port, or the first and the last with a dash between them.
pub fn parse_ports(text: &str) -> Option<RangeInclusive<u16>> {
    let (first, last) = text.split_once('-').unwrap_or((text, text));
    let ports = first.trim().parse().ok()?..=last.trim().parse().ok()?;
    Some(ports).filter(|ports| !ports.is_empty() && !ports.contains(&0))
}

impl StoreSettings {
    fn from_source(source: &Source<'_>) -> Self {
        // Spaces may be a part of a password, but the end of a line from an editor is not.
        let password =
            (source.lookup)("MC_REDIS_PASSWORD").map(|text| text.trim_end_matches(['\r', '\n']).to_owned());
        Self {
            cluster: source.text("MC_METADATA_CLUSTER_ID"),
            advertised_host: source.lenient(
                "MC_TCP_BIND_ADDRESS",
                "an address or a host name, with no port",
                "the first LAN address",
                |text| Name::parse_host(text).ok(),
                // What `ip address` prints ends in the length of a prefix.
                |text| {
                    Name::parse(text.split('/').next()?)
                        .ok()
                        .map(|name| Name { port: None, ..name })
                        .filter(|_| !text.contains("//"))
                },
            ),
            legacy_binding: source.is_set("MC_LEGACY_RPC_PORT_BINDING"),
            ipv6: source.is_set("MC_USE_IPV6"),
            redis_username: source.text("MC_REDIS_USERNAME"),
            redis_password: password.filter(|password| !password.is_empty()).map(Secret),
            redis_database: source.lenient_number("MC_REDIS_DB_INDEX", 0..=255, Otherwise::LeadingDigits, 0),
        }
    }
}

fn balances_bond(source: &Source<'_>) -> bool {
    let parse = |text: &str| text.parse().ok().or_else(|| within(text, &(0..=1)).map(|number| number == 1));
    source.lenient("MC_MLX5_QP_LAG_PORT_BALANCE", "0, 1, false or true", 0, parse, |_| None) == Some(true)
}

/// As in Mooncake, one bad entry voids the list.
fn udp_source_ports(source: &Source<'_>) -> Vec<u16> {
    const NAME: &str = "MC_MLX5_QP_UDP_SPORTS";
    let text = source.text(NAME).unwrap_or_default();
    let entries = text.split(',').map(str::trim).filter(|entry| !entry.is_empty());
    entries.map(str::parse).collect::<std::result::Result<_, _>>().unwrap_or_else(|_| {
        source.pass_over(NAME, "the driver's ports", "ports with commas between them, such as 49152,49153");
        Vec::new()
    })
}

impl RdmaSettings {
    fn from_source(source: &Source<'_>) -> Result<Self> {
        use Otherwise::{Default, LeadingDigits};
        const CQ_DEPTHS: RangeInclusive<u32> = 1..=1 << 22;
        // NCCL's variable is not ours to judge.
        let nccls_gid = source.number("NCCL_IB_GID_INDEX", 0..=u8::MAX).unwrap_or(None);
        let other_gid =
            nccls_gid.map_or("the best GID".into(), |index| format!("NCCL_IB_GID_INDEX, {index}"));
        let mtu = |text: &str| text.parse().ok().filter(|bytes| [512, 1024, 2048, 4096].contains(bytes));
        // Mooncake's 2 means "where the device has it", which is what on means here. It reads a word as 0.
        let ordering = |text: &str| within(text, &(0..=2));
        let odd_ordering = |text: &str| {
            ordering(Some(leading_digits(text)).filter(|digits| !digits.is_empty()).unwrap_or("0"))
        };
        Ok(Self {
            cq_depth: source
                .number("WEIR_CQ_DEPTH", CQ_DEPTHS)?
                .unwrap_or_else(|| source.number_or("MC_MAX_CQE_PER_CTX", CQ_DEPTHS, Default, 4096)),
            // Mooncake would read `64K` as 64 in these sizes, which nobody means.
            send_queue_depth: source.number_or("MC_MAX_WR", 1..=1 << 16, Default, 256),
            slice_bytes: source.number_or("MC_SLICE_SIZE", 1..=1 << 30, Default, 256 << 10),
            pack_bytes: source.number("WEIR_PACK_BYTES", 0..=1 << 20)?.unwrap_or(1024),
            pin_max_bytes: source
                .lenient_number("MC_MAX_MR_SIZE", 4096..=u64::MAX, Default, "the NICs' limit")
                .unwrap_or(u64::MAX),
            parallel_pin_min_bytes: match source.number_or(
                "MC_ENABLE_PARALLEL_REG_MR",
                -1..=1,
                LeadingDigits,
                -1,
            ) {
                -1 => 4 << 30,
                0 => u64::MAX,
                _ => 0,
            },
            prefers_peermem: source.lenient_switch("WITH_NVIDIA_PEERMEM", true),
            keeps_to_rails: source.is_set("MC_ENABLE_DEST_DEVICE_AFFINITY"),
            data_qps: source.number_or("MC_NUM_QP_PER_EP", 1..=256, LeadingDigits, 2),
            device_filter: NicFilter::parse(
                "MC_TE_FILTERS",
                &source.text("MC_TE_FILTERS").unwrap_or_default(),
            ),
            topology_file: source.text("MC_CUSTOM_TOPO_JSON"),
            nic: NicOptions {
                port: source.number_or("MC_IB_PORT", 1..=u8::MAX, LeadingDigits, 1),
                gid_index: source.number_or_auto("MC_GID_INDEX", u8::MAX, other_gid).or(nccls_gid),
                mtu_bytes: source
                    .lenient("MC_MTU", "512, 1024, 2048 or 4096", 4096, mtu, |text| mtu(leading_digits(text)))
                    .unwrap_or(4096),
                pkey_index: source.number_or("MC_PKEY_INDEX", 0..=u16::MAX, LeadingDigits, 0),
                traffic_class: source.number_or_auto("MC_IB_TC", u8::MAX, 0).unwrap_or(0),
                service_level: source.number_or_auto("MC_IB_SL", 15, 0).unwrap_or(0),
                relaxed_ordering: source.lenient(
                    "MC_IB_PCI_RELAXED_ORDERING",
                    "0, 1 or 2",
                    1,
                    ordering,
                    odd_ordering,
                ) != Some(0),
                balances_bond: balances_bond(source),
                is_single_threaded: source.text("MLX5_SINGLE_THREADED").as_deref() == Some("1"),
                udp_source_ports: udp_source_ports(source),
            },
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
    fn a_bad_value_of_weirs_own_is_an_error_that_names_its_variable() {
        for (name, value) in [
            ("WEIR_CQ_DEPTH", "0"),
            ("WEIR_CQ_DEPTH", "16k"),
            ("WEIR_PACK_BYTES", "1k"),
            ("WEIR_SAME_HOST", "maybe"),
            ("WEIR_SOCKET_DIR", "run/weir"),
            ("WEIR_BIND", "eth0"),
            ("WEIR_VERIFY", "maybe"),
            ("WEIR_METRICS_PORT", "9407-9400"),
            ("WEIR_METRICS_PORT", "0"),
            ("WEIR_LOG", "0"),
            ("WEIR_ENCRYPT", "yes"),
            ("WEIR_ENCRYPT", "all"),
            ("WEIR_KEY_OVERLAP", "10m"),
        ] {
            assert!(with(name, value).unwrap_err().message().contains(name), "{name}");
        }
    }

    #[test]
    fn no_value_of_any_of_mooncakes_variables_is_an_error() {
        for value in ["0", "-7", "+", "1.5", "9000", "99999999999999999999999", "4K", "auto", "a b:/\n", "é"]
        {
            let lookup = |name: &str| name.starts_with("MC_").then(|| value.to_owned());
            let passed_over = Settings::from_source(&lookup).unwrap().passed_over;
            assert!(passed_over.iter().any(|value| value.variable == "MC_MTU"), "{value}");
        }
    }

    #[test]
    fn an_odd_value_of_mooncakes_acts_as_the_one_that_its_warning_names() {
        for (name, value, instead, acts_as) in [
            ("MC_LOG_LEVEL", "0", "warning", ""),
            ("MC_MTU", "9000", "4096", ""),
            ("MC_MTU", "1024B", "1024", "1024"),
            ("MC_TRANSFER_TIMEOUT", "60s", "60", "60"),
            ("MC_TRANSFER_TIMEOUT", "1.5", "5", "5"),
            ("MC_TRANSFER_TIMEOUT", "-1", "5", "5"),
            ("MC_TRANSFER_TIMEOUT", "999999999", "31536000", "31536000"),
            ("MC_TRANSFER_TIMEOUT", "99999999999999999999999", "31536000", "31536000"),
            ("MC_HANDSHAKE_CONNECT_TIMEOUT", "0", "5", ""),
            ("MC_HANDSHAKE_PORT", "70000", "12001", ""),
            ("MC_HANDSHAKE_MAX_LENGTH", "2097152B", "1048576", ""),
            ("MC_MIN_RPC_PORT", "18000", "the ports 15000 to 17000", ""),
            ("MC_MIN_RPC_PORT", "80", "the ports 15000 to 17000", ""),
            ("MC_MAX_PRC_PORT", "14000", "the ports 15000 to 17000", ""),
            ("MC_MAX_RPC_PORT", "16000,", "16000", "16000"),
            ("MC_TCP_PROTO", "1.0", "2", ""),
            ("MC_TCP_MAX_CONNECTIONS_PER_PEER", "0", "16", ""),
            ("MC_TCP_BIND_ADDRESS", "a:80", "a", "a"),
            ("MC_TCP_BIND_ADDRESS", "192.0.2.1/24", "192.0.2.1", "192.0.2.1"),
            ("MC_TCP_BIND_ADDRESS", "tcp://a", "the first LAN address", ""),
            ("MC_REDIS_DB_INDEX", "256", "0", ""),
            ("MC_SLICE_SIZE", "64K", "262144", ""),
            ("MC_MAX_MR_SIZE", "0", "the NICs' limit", ""),
            ("MC_GID_INDEX", "3 # RoCE v2", "3", "3"),
            ("MC_GID_INDEX", "auto", "the best GID", ""),
            ("MC_IB_PORT", "0", "1", ""),
            ("MC_ENABLE_PARALLEL_REG_MR", "2", "-1", ""),
            ("WITH_NVIDIA_PEERMEM", "never", "1", "ON"),
            ("MC_IB_SL", "16", "0", ""),
            ("MC_MLX5_QP_UDP_SPORTS", "49152,70000", "the driver's ports", ""),
            ("MC_MLX5_QP_LAG_PORT_BALANCE", "yes", "0", ""),
            ("MC_IB_PCI_RELAXED_ORDERING", "false", "0", "0"),
            ("MC_IB_PCI_RELAXED_ORDERING", "3", "1", ""),
        ] {
            let mut settings = with(name, value).unwrap();
            let [PassedOver { sentence, .. }] = &std::mem::take(&mut settings.passed_over)[..] else {
                panic!("{name}={value} did not draw one warning");
            };
            assert!(
                sentence.starts_with(&format!("{name} is {value:?}, so Weir uses {instead}; ")),
                "{sentence}"
            );
            assert_eq!(settings, with(name, acts_as).unwrap(), "{name}={value}");
        }
    }
}
