//! Mooncake's priority matrix: for each memory location, the preferred NICs and then the others.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::or_default;
use crate::base::error::{Result, error};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topology(pub BTreeMap<String, Choice>);

/// Preferred devices, then fallback devices.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Choice(
    #[serde(deserialize_with = "or_default")] pub Vec<String>,
    #[serde(deserialize_with = "or_default")] pub Vec<String>,
);

impl Topology {
    /// Reads the JSON that users give to `installTransport`. Blank text names no device.
    pub fn parse(text: &str) -> Result<Self> {
        let json = text.trim_start_matches('\u{feff}').trim();
        if json.is_empty() {
            return Ok(Self::default());
        }
        let invalid = |why: &dyn Display| {
            error!(
                Invalid,
                r#"the topology is not valid ({why}); write it like {{"cpu:0": [["mlx5_0"], []]}}"#
            )
        };
        // Mooncake's parser takes comments and trailing commas.
        let mut strict = json.as_bytes().to_vec();
        json_strip_comments::strip_slice(&mut strict)
            .map_err(|_| invalid(&"it has a / that begins no comment"))?;
        // Line ends within a comment come back, so that an error names the right line.
        json.match_indices('\n').for_each(|(at, _)| strict[at] = b'\n');
        let mut topology: Self = serde_json::from_slice(&strict).map_err(|why| invalid(&why))?;
        for Choice(preferred, others) in topology.0.values_mut() {
            for names in [preferred, others] {
                *names =
                    names.iter().map(|name| name.trim().to_owned()).filter(|name| !name.is_empty()).collect();
            }
        }
        Ok(topology)
    }

    /// As `parse`, for a file that may have been saved as UTF-16, as Windows tools do.
    pub fn parse_file(bytes: &[u8]) -> Result<Self> {
        Self::parse(&encoding_rs::UTF_8.decode(bytes).0)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each device once, in order of first appearance.
    pub fn devices(&self) -> Vec<&str> {
        let mut devices = Vec::new();
        for name in self.0.values().flat_map(|choice| choice.0.iter().chain(&choice.1)) {
            if !devices.contains(&name.as_str()) {
                devices.push(name);
            }
        }
        devices
    }

    /// Which entry, counted from 0, is for `address` in a region at `location`, or `usize::MAX` if none
    /// is. Also gives the addresses around it that fare alike.
    pub fn place_of(&self, location: &str, region: Range<u64>, address: u64) -> (Range<u64>, usize) {
        let find =
            |is_it: &dyn Fn(&str) -> bool| self.0.keys().position(|key| is_it(key)).unwrap_or(usize::MAX);
        // `segments:<page size>:<node>,...` is a region in equal parts, each on one NUMA node.
        let Some((_, nodes)) = location.strip_prefix("segments:").and_then(|rest| rest.split_once(':'))
        else {
            return (region, find(&|key| key == location));
        };
        let part_bytes = (region.end - region.start).div_ceil(nodes.split(',').count() as u64);
        let part = (address - region.start) / part_bytes;
        let (start, node) =
            (region.start + part * part_bytes, nodes.split(',').nth(part as usize).unwrap_or(""));
        let end = start.saturating_add(part_bytes).min(region.end);
        (start..end, find(&|key| key.strip_prefix("cpu:") == Some(node.trim())))
    }

    /// Spells each device as `known` does, where they differ only in letter case.
    pub fn respell(&mut self, known: &[String]) {
        let names = self.0.values_mut().flat_map(|choice| choice.0.iter_mut().chain(&mut choice.1));
        for name in names.filter(|name| !known.contains(name)) {
            known
                .iter()
                .find(|known| known.eq_ignore_ascii_case(name))
                .into_iter()
                .for_each(|known| name.clone_from(known));
        }
    }

    pub fn retain(&mut self, keep: impl Fn(&str) -> bool) {
        for Choice(preferred, others) in self.0.values_mut() {
            preferred.retain(|name| keep(name));
            others.retain(|name| keep(name));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn devices_come_in_order_of_first_appearance() {
        let text = "\u{feff} {\"cpu:0\": [[\"b\", \" a\"], [\"c\"]],\r\n \"cpu:1\": [[\"a\", \"\"], null]}\n";
        let topology = Topology::parse(text).unwrap();
        assert_eq!(topology.devices(), ["b", "a", "c"]);
    }

    #[test]
    fn a_location_has_its_entry_and_segments_have_one_each() {
        let topology =
            Topology::parse(r#"{"cpu:0": [[], []], "cpu:1": [[], []], "cuda:0": [[], []]}"#).unwrap();
        let place = |location, address| topology.place_of(location, 100..400, address);
        assert_eq!([place("cuda:0", 100), place("*", 100)], [(100..400, 2), (100..400, usize::MAX)]);
        let parts = [199, 200, 399].map(|address| place("segments:4096:1,0,7", address));
        assert_eq!(parts, [(100..200, 1), (200..300, 0), (300..400, usize::MAX)]);
        assert_eq!(place("segments:4096:", 399), (100..400, usize::MAX));
    }

    #[test]
    fn comments_and_trailing_commas_pass_as_in_mooncake() {
        let text = "// né\n{\"cpu:0\": [[\"a//b\", /* , */ \"\\\",]\", ], [],], // end\n}";
        assert_eq!(Topology::parse(text).unwrap().devices(), ["a//b", "\",]"]);
        assert!(Topology::parse("/*\n\n*/ {x").unwrap_err().message().contains("line 3"));
    }

    #[test]
    fn a_device_may_be_in_any_letter_case() {
        let mut topology = Topology::parse(r#"{"cpu:0": [["MLX5_0", "roceP1"], ["other"]]}"#).unwrap();
        topology.respell(&["mlx5_0", "rocep1", "roceP1"].map(String::from));
        assert_eq!(topology.devices(), ["mlx5_0", "roceP1", "other"]);
    }

    #[test]
    fn a_file_may_be_utf_16() {
        let text = "\u{feff}{\"cpu:0\": [[\"a\"], []]}\r\n";
        for unit in [u16::to_le_bytes, u16::to_be_bytes] {
            let bytes: Vec<u8> = text.encode_utf16().flat_map(unit).collect();
            assert_eq!(Topology::parse_file(&bytes).unwrap().devices(), ["a"]);
        }
    }

    #[test]
    fn a_wrong_shape_shows_the_right_one() {
        for text in
            ["{", "[]", "{} /x", r#"{"cpu:0": ["a"]}"#, r#"{"cpu:0": [["a"]]}"#, r#"{"cpu:0": [[1], []]}"#]
        {
            assert!(Topology::parse(text).unwrap_err().message().contains("write it like"), "{text}");
        }
    }
}
