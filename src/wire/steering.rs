//! Making a stock peer choose the NICs that Weir means. It goes only by a buffer's name and the priority matrix.

use super::metadata::Device;
use super::topology::{Choice, Topology};

/// Gives the name for a buffer at `location` that has keys only on some devices, and an entry for it in the matrix.
pub fn restrict(matrix: &mut Topology, devices: &[Device], location: &str, has_key: &[bool]) -> String {
    let named = |wanted| {
        let chosen = devices.iter().zip(has_key).filter(|(_, has_key)| **has_key == wanted);
        Vec::from_iter(chosen.map(|(device, _)| device.name.clone()))
    };
    let (keyed, entry) = (named(true), matrix.0.get(location));
    let name = format!("{} without {}", entry.map_or("*", |_| location), named(false).join(","));
    let Choice(mut preferred, mut others) = entry.cloned().unwrap_or_default();
    [&mut preferred, &mut others].into_iter().for_each(|names| names.retain(|name| keyed.contains(name)));
    if preferred.is_empty() && others.is_empty() {
        preferred = keyed;
    }
    matrix.0.insert(name.clone(), Choice(preferred, others));
    name
}

/// Stock numbers the devices as they first appear in the matrix, and takes those numbers for places in `devices`.
/// It reads the entries in sorted order into a `std::unordered_map`, and then walks that. libstdc++ puts an entry at
/// the front if its bucket is empty, so a last entry that lists every device, under a name with a bucket to itself,
/// decides the numbers.
pub fn fix_numbers(matrix: &mut Topology, devices: &[Device]) {
    /// libstdc++'s, as a map grows by insertion.
    const BUCKET_COUNTS: [u64; 9] = [13, 29, 59, 127, 257, 541, 1109, 2357, 5087];
    let names = Vec::from_iter(devices.iter().map(|device| device.name.clone()));
    let is_in_order = |Choice(preferred, others): &Choice| preferred.iter().chain(others).eq(&names);
    let buckets = BUCKET_COUNTS.into_iter().find(|&count| count > matrix.0.len() as u64);
    let Some((buckets, last)) = buckets.zip(matrix.0.keys().next_back()) else { return };
    if matrix.0.values().all(is_in_order) {
        return;
    }
    let taken = Vec::from_iter(matrix.0.keys().map(|key| string_hash(key) % buckets));
    let mut candidates = (0u32..).map(|number| format!("{last}~{number}"));
    let name = candidates.find(|name| !taken.contains(&(string_hash(name) % buckets)));
    matrix.0.insert(name.expect("there are more buckets than entries"), Choice(names, Vec::new()));
}

/// libstdc++'s `std::hash<std::string>` on a 64-bit machine, which is MurmurHash64A.
fn string_hash(text: &str) -> u64 {
    const SEED: u64 = 0xc70f_6907;
    let times = |value: u64| value.wrapping_mul(0xc6a4_a793_5bd1_e995);
    let mix = |value: u64| value ^ value >> 47;
    let hash = text.as_bytes().chunks(8).fold(SEED ^ times(text.len() as u64), |hash, bytes| {
        let word = bytes.iter().rfold(0, |word, &byte| word << 8 | u64::from(byte));
        times(hash ^ if bytes.len() == 8 { times(mix(times(word))) } else { word })
    });
    mix(times(mix(hash)))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    fn devices() -> [Device; 3] {
        ["a", "b", "c"].map(|name| Device { name: name.into(), ..Device::default() })
    }

    #[test]
    fn a_restricted_entry_keeps_what_it_can_of_its_locations_lists() {
        let mut matrix = Topology::parse(r#"{"cuda:0": [["a"], ["b", "c"]], "cpu:0": [["a"], []]}"#).unwrap();
        let mut entry = |location, has_key: [bool; 3]| {
            let name = restrict(&mut matrix, &devices(), location, &has_key);
            format!("{name}: {}/{}", matrix.0[&name].0.concat(), matrix.0[&name].1.concat())
        };
        assert_eq!(entry("cuda:0", [true, false, true]), "cuda:0 without b: a/c");
        assert_eq!(entry("cuda:0", [false, true, true]), "cuda:0 without a: /bc");
        assert_eq!(entry("cpu:0", [false, false, true]), "cpu:0 without a,b: c/");
        assert_eq!(entry("segments:4096:0,1", [false, true, true]), "* without a: bc/");
    }

    #[test]
    fn the_entry_that_lists_every_device_comes_first_in_the_real_libstdcxx() {
        const PROGRAM: &str = r#"
            #include <cstdio>
            #include <string>
            #include <unordered_map>
            int main(int, char **keys) {
                std::unordered_map<std::string, int> map;
                while (*++keys) map[*keys];
                std::printf("%s", map.begin()->first.c_str());
            }"#;
        let program = std::env::temp_dir().join(format!("weir-first-key-{}", std::process::id()));
        let compile = ["-c", r#"printf %s "$1" | g++ -x c++ -o "$2" -"#, "sh", PROGRAM];
        assert!(Command::new("sh").args(compile).arg(&program).status().unwrap().success());
        for count in (1..32).chain([58, 59, 126, 256, 540, 1108, 2356, 2357]) {
            let entry = |gpu| (format!("cuda:{gpu}"), Choice(vec!["c".into()], Vec::new()));
            let mut matrix = Topology((0..count).map(entry).collect());
            fix_numbers(&mut matrix, &devices());
            let first = Command::new(&program).args(matrix.0.keys()).output().unwrap().stdout;
            assert_eq!(matrix.0[str::from_utf8(&first).unwrap()].0, ["a", "b", "c"], "{count}");
        }
        std::fs::remove_file(program).unwrap();
    }
}
