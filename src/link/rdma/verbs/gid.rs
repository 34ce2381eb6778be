//! Chooses the GID that a port sends from. No I/O.

use std::net::Ipv6Addr;

use crate::base::error::{Result, error};
use crate::link::rdma::nic::Gid;

/// One row of a port's GID table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub index: u8,
    pub gid: Gid,
    /// InfiniBand or RoCE v2, as against RoCE v1 or a type that could not be read.
    pub preferred_type: bool,
    pub interface: Option<String>,
    /// That interface has the address in this network namespace. The table shows those of every namespace.
    pub is_own: bool,
}

/// Container networks, whose addresses other hosts' NICs seldom reach.
const OVERLAY_PREFIXES: [&str; 6] = ["flannel", "cni", "calico", "vxlan", "docker", "tunl0"];

/// Best first. The order is Mooncake's, so that both engines pick the same network.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Rank {
    Routable,
    RoutableWithoutInterface,
    Private,
    Local,
    PrivateWithoutInterface,
    LocalWithoutInterface,
    OtherType,
}

/// The entry at `wanted`, or else the best one, and of equals the `present` one. An all-zero GID marks an empty row.
pub fn select(table: &[Entry], wanted: Option<u8>, present: Option<Gid>) -> Result<&Entry> {
    let filled = || table.iter().filter(|entry| entry.gid != [0; 16]);
    let order = |entry: &&Entry| {
        // A container with only a link-local address of its own is better off with the host's.
        let is_fit = entry.is_own && rank(entry) < Rank::Local;
        (!is_fit, rank(entry), !entry.is_own, Some(entry.gid) != present, entry.index)
    };
    let best = filled().min_by_key(order).ok_or_else(|| {
        error!(
            Device,
            "the port has no GID: give its network interface an address, in this network namespace"
        )
    })?;
    let Some(wanted) = wanted else { return Ok(best) };
    filled().find(|entry| entry.index == wanted).ok_or_else(|| {
        let choices: Vec<_> =
            filled().map(|entry| format!("{} ({})", entry.index, Ipv6Addr::from(entry.gid))).collect();
        error!(
            Device,
            "the port has no GID at index {wanted}: unset MC_GID_INDEX and NCCL_IB_GID_INDEX, or choose from {}",
            choices.join(", ")
        )
    })
}

fn rank(entry: &Entry) -> Rank {
    if !entry.preferred_type {
        return Rank::OtherType;
    }
    let address = Ipv6Addr::from(entry.gid);
    let ipv4 = address.to_ipv4_mapped();
    let overlay = |name: &str| OVERLAY_PREFIXES.iter().any(|prefix| name.starts_with(prefix));
    let local = address.is_unicast_link_local()
        || ipv4.is_some_and(|address| address.is_link_local())
        || entry.interface.as_deref().is_some_and(overlay);
    // The ranges that pod networks draw from; 192.168/16 is not among them.
    let private = matches!(
        ipv4.map(|address| address.octets()),
        Some([10, ..] | [172, 16..=31, ..] | [100, 64..=127, ..])
    );
    match (local, private, entry.interface.is_some()) {
        (true, _, true) => Rank::Local,
        (true, _, false) => Rank::LocalWithoutInterface,
        (false, true, true) => Rank::Private,
        (false, true, false) => Rank::PrivateWithoutInterface,
        (false, false, true) => Rank::Routable,
        (false, false, false) => Rank::RoutableWithoutInterface,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Address, interface and whether the type is preferred.
    type Row = (&'static str, Option<&'static str>, bool);

    fn table(rows: &[Row]) -> Vec<Entry> {
        let entry = |(index, &(address, interface, preferred_type)): (u8, &Row)| Entry {
            index,
            gid: address.parse::<Ipv6Addr>().unwrap().octets(),
            preferred_type,
            interface: interface.map(String::from),
            is_own: false,
        };
        (0..).zip(rows).map(entry).collect()
    }

    fn chosen(rows: &[Row], wanted: Option<u8>) -> Result<u8> {
        select(&table(rows), wanted, None).map(|entry| entry.index)
    }

    #[test]
    fn each_class_beats_those_below_it_and_ties_go_to_the_lowest_index() {
        let eth = Some("eth0");
        let classes: [&[Row]; 7] = [
            &[
                ("::ffff:192.168.0.1", eth, true),
                ("::ffff:172.15.0.1", eth, true),
                ("::ffff:172.32.0.1", eth, true),
                ("::ffff:100.63.0.1", eth, true),
                ("::ffff:100.128.0.1", eth, true),
                ("2001:db8::1", eth, true),
            ],
            &[("::ffff:192.0.2.1", None, true)],
            &[
                ("::ffff:10.0.0.1", eth, true),
                ("::ffff:172.16.0.1", eth, true),
                ("::ffff:172.31.0.1", eth, true),
                ("::ffff:100.64.0.1", eth, true),
                ("::ffff:100.127.0.1", eth, true),
            ],
            &[
                ("fe80::1", eth, true),
                ("::ffff:169.254.0.1", eth, true),
                ("::ffff:10.0.0.1", Some("flannel.1"), true),
                ("::ffff:192.0.2.1", Some("docker0"), true),
            ],
            &[("::ffff:10.0.0.1", None, true)],
            &[("fe80::1", None, true)],
            &[("::ffff:192.0.2.1", eth, false), ("fe80::1", None, false)],
        ];
        let rows =
            || classes.iter().enumerate().flat_map(|(class, rows)| rows.iter().map(move |row| (class, *row)));
        for (first_class, first) in rows() {
            for (second_class, second) in rows() {
                let expected = u8::from(second_class < first_class);
                assert_eq!(chosen(&[first, second], None), Ok(expected), "{first:?} against {second:?}");
            }
        }
    }

    #[test]
    fn an_address_of_this_namespace_wins_unless_it_is_only_local() {
        let rows = ["::ffff:192.0.2.1", "fe80::1", "::ffff:10.0.0.1", "::ffff:192.0.2.2"];
        let chosen = |own: usize| {
            let mut table = table(&rows.map(|address| (address, Some("net1"), true)));
            table[own].is_own = true;
            select(&table, None, None).unwrap().index
        };
        assert_eq!([1, 2, 3].map(chosen), [0, 2, 3]);
    }

    #[test]
    fn the_present_address_is_left_only_for_a_better_one() {
        let table =
            table(&["::ffff:192.0.2.1", "::ffff:192.0.2.2", "fe80::1"].map(|gid| (gid, Some("eth0"), true)));
        assert_eq!([1, 2].map(|row| select(&table, None, Some(table[row].gid)).unwrap().index), [1, 0]);
    }

    #[test]
    fn the_operators_index_wins() {
        assert_eq!(chosen(&[("2001:db8::1", None, true), ("fe80::1", None, false)], Some(1)), Ok(1));
    }

    #[test]
    fn an_empty_row_is_never_chosen() {
        let rows = [("::", Some("eth0"), true), ("fe80::1", None, false)];
        assert_eq!(chosen(&rows, None), Ok(1));
        for index in [0, 2] {
            let error = chosen(&rows, Some(index)).unwrap_err();
            assert!(error.message().ends_with("choose from 1 (fe80::1)"), "{error}");
        }
        assert!(chosen(&rows[..1], None).unwrap_err().message().contains("give its network interface"));
    }
}
