//! `WEIR_ALLOW`: address ranges, and words that stand for some.

use std::net::{IpAddr, Ipv4Addr};
use std::ops::RangeInclusive;

use ipnet::IpNet;

use super::error::{Result, error};

const ALL: [&str; 2] = ["0.0.0.0/0", "::/0"];
/// RFC 1918 and RFC 4193, and the link-local range of each family.
const PRIVATE: [&str; 6] =
    ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7", "169.254.0.0/16", "fe80::/10"];

/// An IPv4 address is the same whether or not it is mapped into IPv6, and lies only in IPv4 ranges.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Allow {
    /// The ranges as they are written, with the words spelt out.
    pub entries: Vec<String>,
    ranges: Vec<RangeInclusive<IpAddr>>,
    /// Only an engine knows which subnets it is on.
    pub subnet: bool,
}

impl Allow {
    /// Takes words, addresses, `address/prefix` and `first-last`, between commas, semicolons or spaces.
    pub fn parse(text: &str) -> Result<Self> {
        const EXAMPLE: &str = "list the words subnet, private or all, or ranges such as 10.0.0.0/8, fd00::/8, \
                               10.1.2.3 or 10.1.2.3-10.1.2.9";
        let uncommented = text.lines().map(|line| line.split_once('#').map_or(line, |parts| parts.0));
        let is_gap = |character: char| character.is_whitespace() || ",;\"'\u{feff}".contains(character);
        let mut allow = Self::default();
        for entry in uncommented.flat_map(|line| line.split(is_gap)).filter(|entry| !entry.is_empty()) {
            match entry.to_ascii_lowercase().as_str() {
                "subnet" => allow.subnet = true,
                "private" => allow.entries.extend(PRIVATE.map(String::from)),
                "all" => allow.entries.extend(ALL.map(String::from)),
                _ => allow.entries.push(entry.into()),
            }
        }
        if allow == Self::default() {
            return Err(error!(Invalid, "WEIR_ALLOW is set but empty; unset it, or {EXAMPLE}"));
        }
        let parse = |entry: &String| {
            range(entry)
                .ok_or_else(|| error!(Invalid, "WEIR_ALLOW has {entry:?}, which is no range; {EXAMPLE}"))
        };
        Ok(Self { ranges: allow.entries.iter().map(parse).collect::<Result<_>>()?, ..allow })
    }

    /// Leaves `subnet` out.
    pub fn lists(&self, address: IpAddr) -> bool {
        self.ranges.iter().any(|range| range.contains(&address.to_canonical()))
    }

    /// In either family.
    pub fn is_everyone(&self) -> bool {
        ALL.into_iter().filter_map(range).any(|all| self.ranges.contains(&all))
    }
}

fn address(text: &str) -> Option<IpAddr> {
    text.strip_prefix('[').map_or(Some(text), |rest| rest.strip_suffix(']'))?.parse().ok()
}

fn range(text: &str) -> Option<RangeInclusive<IpAddr>> {
    let (first, last) = match (text.split_once('/'), text.split_once('-')) {
        (Some((network, prefix)), _) => subnet(address(network)?, prefix)?,
        (_, Some((first, last))) => (address(first)?, address(last)?),
        _ => (address(text)?, address(text)?),
    };
    let (first, last) = (first.to_canonical(), last.to_canonical());
    (first.is_ipv4() == last.is_ipv4() && first <= last).then_some(first..=last)
}

/// The ends of the subnet that `member` is in.
fn subnet(member: IpAddr, prefix: &str) -> Option<(IpAddr, IpAddr)> {
    let net = match prefix.parse::<Ipv4Addr>() {
        Ok(mask) if member.is_ipv4() => IpNet::with_netmask(member, mask.into()),
        _ => IpNet::new(member, prefix.parse().ok()?),
    };
    // `::ffff:10.0.0.0/8` is a slip for /104, and would not cover that network.
    let is_slip = |net: &IpNet| member.to_canonical() != member && net.prefix_len() < 96;
    net.ok().filter(|net| !is_slip(net)).map(|net| (net.network(), net.broadcast()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_form_has_its_ends() {
        for (text, inside, outside) in [
            ("10.1.0.0/16", "10.1.0.0 10.1.255.255 ::ffff:10.1.2.3", "10.0.255.255 10.2.0.0 ::10.1.2.3"),
            ("10.1.2.3/255.255.0.0", "10.1.0.0 10.1.255.255", "10.2.0.0"),
            ("10.0.0.7", "10.0.0.7", "10.0.0.6 10.0.0.8"),
            ("10.0.0.7/32", "10.0.0.7", "10.0.0.6 10.0.0.8"),
            ("10.0.0.3-10.0.1.9", "10.0.0.3 10.0.1.9", "10.0.0.2 10.0.1.10"),
            ("0.0.0.0/0", "0.0.0.0 255.255.255.255", "::1"),
            ("::/0", "::1 ffff::", "10.0.0.1 ::ffff:10.0.0.1"),
            ("[FD00::]/8", "fd00:: fdff::1", "fc00:: fe00::"),
            ("ALL", "0.0.0.0 8.8.8.8 ::1 2001:db8::1", ""),
            ("Subnet, 10.0.0.7", "10.0.0.7", "10.0.0.8 127.0.0.1"),
            (
                "private",
                "10.0.0.0 10.255.255.255 172.16.0.0 172.31.255.255 192.168.0.0 192.168.255.255 169.254.0.1 fc00:: \
                 fdff::1 fe80::1 febf::1",
                "9.255.255.255 11.0.0.0 172.15.255.255 172.32.0.0 192.169.0.0 169.255.0.0 100.64.0.1 127.0.0.1 ::1 \
                 fbff::1 fe00:: fec0::1",
            ),
            ("::ffff:10.0.0.0/104", "10.9.9.9", "11.0.0.0"),
            (
                "\u{feff}\"10.0.0.1\"; '::1',\t10.0.0.3, # 10.0.0.2\r\n10.0.0.4\r\n",
                "10.0.0.1 ::1 10.0.0.4",
                "10.0.0.2",
            ),
        ] {
            let has = |address: &str| Allow::parse(text).unwrap().lists(address.parse().unwrap());
            assert!(inside.split(' ').all(has) && !outside.split_whitespace().any(has), "{text}");
        }
    }

    #[test]
    fn what_is_doubtful_is_refused() {
        let entries = "10.0.0.0/33 ::/129 10.0.0.0/ 10/8 010.0.0.1 10.0.0.* node-1 10.0.0.1:80 10.0.0.9-10.0.0.1 \
                       10.0.0.1-::1 10.0.0.0/255.0.255.0 ::ffff:10.0.0.0/8 fe80::1%eth0 [::1 subnets * any";
        for entry in entries.split(' ') {
            assert!(Allow::parse(&format!("::1,{entry}")).unwrap_err().message().contains(entry), "{entry}");
        }
        assert!(Allow::parse(" , ").unwrap_err().message().contains("empty"));
    }
}
