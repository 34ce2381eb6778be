//! Which pairs of NICs suit memory at a local and a remote location, by the two priority matrices.

use crate::wire::metadata::SegmentMetadata;
use crate::wire::topology::{Choice, Topology};

/// This side's NIC and the peer's, each by its place among its engine's.
pub type Pair = (usize, usize);

/// The pairs to use; those to use if none of them works; and the last resort. No pair comes twice.
type Ranks = [Vec<Pair>; 3];

/// Of a peer's. It bounds the paths that one peer can ask for.
const NICS_MAX: usize = 64;

/// One engine's NICs, as a location sees them.
pub struct Side<'a> {
    names: &'a [&'a str],
    best: Vec<usize>,
    all: Vec<usize>,
}

impl<'a> Side<'a> {
    /// As in Mooncake, a location that the matrix lacks may use every NIC. There is at least one.
    pub fn new(names: &'a [&'a str], topology: &Topology, place: usize) -> Self {
        let listed = |wanted: &dyn Fn(&str) -> bool| {
            (0..names.len().min(NICS_MAX)).filter(|&nic| wanted(names[nic])).collect::<Vec<_>>()
        };
        let none = Choice::default();
        let Choice(preferred, others) = topology.0.values().nth(place).unwrap_or(&none);
        let or = |nics: Vec<usize>, wider: Vec<usize>| if nics.is_empty() { wider } else { nics };
        let all =
            or(listed(&|name| preferred.iter().chain(others).any(|one| one == name)), listed(&|_| true));
        Self { names, best: or(listed(&|name| preferred.iter().any(|one| one == name)), all.clone()), all }
    }
}

/// `turn` differs between peers, so that their small transfers do not all take one NIC.
pub fn rank(ours: &Side, theirs: &Side, turn: usize) -> Ranks {
    let is_twin = |(near, far): Pair| ours.names[near] == theirs.names[far];
    let wide = matching(&ours.all, &theirs.all, is_twin, turn);
    let next = |far| {
        let place = theirs.all.iter().position(|&other| other == far).unwrap_or(0);
        theirs.all[(place + 1) % theirs.all.len()]
    };
    let crossed = wide.iter().map(|&(near, far)| (near, next(far))).collect();
    let mut seen = Vec::new();
    [matching(&ours.best, &theirs.best, is_twin, turn), wide, crossed].map(|mut pairs: Vec<Pair>| {
        pairs.retain(|pair| (!seen.contains(pair)).then(|| seen.push(*pair)).is_some());
        pairs
    })
}

/// For a peer of whose paths nothing is known: each of our NICs with one of the peer's, best first.
pub fn pairs_by_name(ours: &[&str], peer: &SegmentMetadata, turn: usize) -> Vec<(usize, String)> {
    let theirs: Vec<_> = peer.devices.iter().map(|device| device.name.as_str()).collect();
    let any = |names| Side::new(names, &Topology::default(), 0);
    let pairs = rank(&any(ours), &any(&theirs), turn).into_iter().flatten();
    pairs.map(|(near, far)| (near, theirs[far].into())).collect()
}

/// As few pairs as use every NIC. NICs of one name go together: they are on one rail of the fabric.
fn matching(ours: &[usize], theirs: &[usize], is_twin: impl Fn(Pair) -> bool, turn: usize) -> Vec<Pair> {
    let twin = |&near: &usize| theirs.iter().map(|&far| (near, far)).find(|&pair| is_twin(pair));
    let mut pairs: Vec<Pair> = ours.iter().filter_map(twin).collect();
    let left = |nics: &[usize], side: fn(&Pair) -> usize| -> Vec<usize> {
        nics.iter().copied().filter(|&nic| pairs.iter().all(|pair| side(pair) != nic)).collect()
    };
    let (near, far) = (left(ours, |pair| pair.0), left(theirs, |pair| pair.1));
    let pick = |left: &[usize], all: &[usize], at: usize| {
        left.get(at).copied().unwrap_or(all[(at + turn) % all.len()])
    };
    let turn_to = turn % pairs.len().max(1);
    pairs.rotate_left(turn_to);
    let mut rest: Vec<Pair> =
        (0..near.len().max(far.len())).map(|at| (pick(&near, ours, at), pick(&far, theirs, at))).collect();
    let turn_to = turn % rest.len().max(1);
    rest.rotate_left(turn_to);
    [pairs, rest].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each NIC is one letter.
    fn ranks(ours: (&str, &str, &str), theirs: (&str, &str, &str), turn: usize) -> [String; 3] {
        let names = [ours.0, theirs.0].map(|names| names.split_inclusive(|_| true).collect::<Vec<_>>());
        let side = |names, (_, preferred, others): (&str, &str, &str)| {
            let list = |names: &str| names.chars().map(String::from).collect();
            Side::new(names, &Topology([("cpu:0".into(), Choice(list(preferred), list(others)))].into()), 0)
        };
        rank(&side(&names[0], ours), &side(&names[1], theirs), turn).map(|pairs| {
            let show = |&(near, far): &Pair| [names[0][near], names[1][far]].concat();
            pairs.iter().map(show).collect::<Vec<_>>().join(" ")
        })
    }

    #[test]
    fn preferred_nics_come_first_and_twins_go_together() {
        let (near_ab, near_cd) = (("abcd", "ab", "cd"), ("dcba", "cd", "ab"));
        assert_eq!(ranks(near_ab, near_ab, 0), ["aa bb", "cc dd", "ab bc cd da"]);
        assert_eq!(ranks(near_ab, near_ab, 1)[0], "bb aa");
        assert_eq!(ranks(near_ab, near_cd, 0), ["ad bc", "aa bb cc dd", "ba cb dc"]);
        assert_eq!(ranks(near_ab, ("abcd", "bc", "ad"), 0)[0], "bb ac");
    }

    #[test]
    fn every_listed_nic_is_used_and_no_other() {
        assert_eq!(ranks(("a", "a", ""), ("xyz", "", "xz"), 0), ["ax az", "", ""]);
        assert_eq!(ranks(("abc", "b", "c"), ("x", "", ""), 0), ["bx", "cx", ""]);
        // A matrix that names none of the NICs says nothing.
        assert_eq!(ranks(("ab", "q", ""), ("ab", "", ""), 0), ["aa bb", "", "ab ba"]);
    }
}
