//! The attributes that take a queue pair from state to state. No I/O.

use std::ffi::c_int;
use std::net::Ipv6Addr;

use super::abi::{self, AhAttr, DeviceAttr, GlobalRoute, QpAttr};
use super::port::mtu_code;
use crate::base::error::{Error, Result, error};
use crate::link::rdma::nic::{FarEnd, Gid, NicInfo, NicOptions};

const PSN_MASK: u32 = (1 << 24) - 1;
/// Mooncake's handshake does not carry this: a Mooncake peer issues and accepts 16 READs at once.
const READS_IN_FLIGHT: c_int = 16;
/// 4.096 µs × 2^14, or 67 ms, for each attempt.
const ACK_TIMEOUT_CODE: u8 = 14;
/// Not 7: Soft-RoCE takes that as "for ever", and never reports a dead peer.
const RETRY_COUNT: u8 = 6;
/// Verbs demands these two, though one-sided work never waits for a receiver.
const RNR_RETRY_COUNT: u8 = 7;
const RNR_TIMER_CODE: u8 = 12;
const HOP_LIMIT: u8 = 16;
const QP_NUMBER_MAX: u32 = (1 << 24) - 1;

/// The arguments of one `ibv_modify_qp`.
pub struct Transition {
    pub state_name: &'static str,
    pub attributes: QpAttr,
    pub mask: c_int,
}

pub fn to_init(options: &NicOptions) -> Transition {
    Transition {
        state_name: "init",
        attributes: QpAttr {
            qp_state: abi::IBV_QPS_INIT,
            pkey_index: options.pkey_index,
            port_num: options.port,
            qp_access_flags: abi::IBV_ACCESS_LOCAL_WRITE
                | abi::IBV_ACCESS_REMOTE_READ
                | abi::IBV_ACCESS_REMOTE_WRITE,
            ..QpAttr::default()
        },
        mask: abi::IBV_QP_STATE | abi::IBV_QP_PKEY_INDEX | abi::IBV_QP_PORT | abi::IBV_QP_ACCESS_FLAGS,
    }
}

pub fn address(info: &NicInfo, options: &NicOptions, gid: Gid, lid: u16) -> AhAttr {
    let grh = GlobalRoute {
        dgid: abi::Gid { raw: gid },
        sgid_index: info.gid_index,
        hop_limit: HOP_LIMIT,
        traffic_class: options.traffic_class,
        ..GlobalRoute::default()
    };
    AhAttr {
        grh,
        dlid: lid,
        sl: options.service_level,
        is_global: 1,
        port_num: options.port,
        ..AhAttr::default()
    }
}

pub fn no_route(failure: impl std::fmt::Display, info: &NicInfo, far: Gid) -> Error {
    let (near, far) = (Ipv6Addr::from(info.gid), Ipv6Addr::from(far));
    error!(Device, "{failure}; check that GID {near} can reach {far}, or choose another with MC_GID_INDEX")
}

/// Both ends must use one MTU, so each takes the lower of the two.
pub fn to_receive(
    info: &NicInfo,
    options: &NicOptions,
    limits: &DeviceAttr,
    far: &FarEnd,
) -> Result<Transition> {
    let path_mtu = mtu_code(info.mtu_bytes.min(far.mtu_bytes)).ok_or_else(|| {
        error!(Protocol, "the peer's MTU of {} bytes is not one that RDMA has", far.mtu_bytes)
    })?;
    if far.number > QP_NUMBER_MAX {
        return Err(error!(Protocol, "the peer's queue pair number {} is longer than 24 bits", far.number));
    }
    Ok(Transition {
        state_name: "ready-to-receive",
        attributes: QpAttr {
            qp_state: abi::IBV_QPS_RTR,
            path_mtu,
            dest_qp_num: far.number,
            rq_psn: far.first_packets.received & PSN_MASK,
            max_dest_rd_atomic: reads_in_flight(limits.max_qp_rd_atom),
            min_rnr_timer: RNR_TIMER_CODE,
            ah_attr: address(info, options, far.gid, far.lid),
            ..QpAttr::default()
        },
        mask: abi::IBV_QP_STATE
            | abi::IBV_QP_PATH_MTU
            | abi::IBV_QP_DEST_QPN
            | abi::IBV_QP_RQ_PSN
            | abi::IBV_QP_MAX_DEST_RD_ATOMIC
            | abi::IBV_QP_MIN_RNR_TIMER
            | abi::IBV_QP_AV,
    })
}

pub fn to_send(limits: &DeviceAttr, far: &FarEnd) -> Transition {
    Transition {
        state_name: "ready-to-send",
        attributes: QpAttr {
            qp_state: abi::IBV_QPS_RTS,
            sq_psn: far.first_packets.sent & PSN_MASK,
            timeout: ACK_TIMEOUT_CODE,
            retry_cnt: RETRY_COUNT,
            rnr_retry: RNR_RETRY_COUNT,
            max_rd_atomic: reads_in_flight(limits.max_qp_init_rd_atom),
            ..QpAttr::default()
        },
        mask: abi::IBV_QP_STATE
            | abi::IBV_QP_SQ_PSN
            | abi::IBV_QP_TIMEOUT
            | abi::IBV_QP_RETRY_CNT
            | abi::IBV_QP_RNR_RETRY
            | abi::IBV_QP_MAX_QP_RD_ATOMIC,
    }
}

pub fn to_error() -> Transition {
    Transition {
        state_name: "the error state",
        attributes: QpAttr { qp_state: abi::IBV_QPS_ERR, ..QpAttr::default() },
        mask: abi::IBV_QP_STATE,
    }
}

fn reads_in_flight(device_max: c_int) -> u8 {
    device_max.clamp(0, READS_IN_FLIGHT) as u8
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::rdma::nic::FirstPackets;

    fn receive(limits: &DeviceAttr, number: u32, mtu_bytes: u32) -> Result<QpAttr> {
        let info = NicInfo { mtu_bytes: 2048, ..NicInfo::default() };
        let options = crate::base::settings::Settings::from_source(&|_| None).unwrap().rdma.nic;
        let far =
            FarEnd { gid: [1; 16], lid: 0, number, mtu_bytes, first_packets: Default::default(), place: 0 };
        to_receive(&info, &options, limits, &far).map(|transition| transition.attributes)
    }

    #[test]
    fn reads_in_flight_are_clamped_to_the_device_in_each_direction() {
        let limits = DeviceAttr { max_qp_rd_atom: 256, max_qp_init_rd_atom: 4, ..DeviceAttr::default() };
        assert_eq!(receive(&limits, 7, 4096).unwrap().max_dest_rd_atomic, 16);
        let first_packets = FirstPackets { sent: 1 << 24 | 5, received: 7 };
        let far = FarEnd { gid: [1; 16], lid: 0, number: 1, mtu_bytes: 1024, first_packets, place: 0 };
        let QpAttr { max_rd_atomic, sq_psn, .. } = to_send(&limits, &far).attributes;
        assert_eq!((max_rd_atomic, sq_psn), (4, 5));
    }

    #[test]
    fn the_lower_mtu_is_used_and_nonsense_from_the_peer_is_refused() {
        let mtu = |number, bytes| receive(&DeviceAttr::default(), number, bytes).ok().map(|set| set.path_mtu);
        assert_eq!([mtu(7, 4096), mtu(7, 1024)], [Some(abi::IBV_MTU_2048), Some(abi::IBV_MTU_1024)]);
        assert_eq!([mtu(7, 0), mtu(7, 1500), mtu(1 << 24, 4096)], [None; 3]);
    }
}
