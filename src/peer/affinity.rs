//! Which pairs of NICs suit memory at a local and a remote location, by the two priority matrices.

use crate::memory::{NicSet, only_nic};
use crate::wire::metadata::SegmentMetadata;
use crate::wire::topology::{Choice, Topology};

/// This side's NIC and the peer's, each by its place among its engine's.
pub type Pair = (usize, usize);

/// The pairs to use, then those to use if none of them works, and so on. No pair comes twice, and no rank is empty.
type Ranks = Vec<Vec<Pair>>;

/// Of a peer's. It bounds the paths that one peer can ask for.
const NICS_MAX: usize = NicSet::BITS as usize;

/// One engine's NICs, as a location sees them. Each list holds the one before, and has at least one NIC.
#[derive(Clone)]
pub struct Side<'a> {
    names: &'a [&'a str],
    best: Vec<usize>,
    /// On the socket of the best.
    near: Vec<usize>,
    all: Vec<usize>,
}

fn or(nics: Vec<usize>, wider: &[usize]) -> Vec<usize> {
    if nics.is_empty() { wider.to_vec() } else { nics }
}

impl<'a> Side<'a> {
    /// As in Mooncake, a location that the matrix lacks may use every NIC.
    pub fn new(names: &'a [&'a str], topology: &Topology, place: usize) -> Self {
        let listed = |wanted: &dyn Fn(&str) -> bool| {
            (0..names.len().min(NICS_MAX)).filter(|&nic| wanted(names[nic])).collect::<Vec<_>>()
        };
        let none = Choice::default();
        let Choice(preferred, others) = topology.0.values().nth(place).unwrap_or(&none);
        let all =
            or(listed(&|name| preferred.iter().chain(others).any(|one| one == name)), &listed(&|_| true));
        let best = or(listed(&|name| preferred.iter().any(|one| one == name)), &all);
        // A NUMA node's entry prefers the NICs of its socket.
        let is_on = |socket: &[String], nic: &usize| socket.iter().any(|name| name == names[*nic]);
        let sockets = topology.0.iter().filter(|entry| entry.0.starts_with("cpu:")).map(|entry| &entry.1.0);
        let sockets = Vec::from_iter(sockets.filter(|socket| best.iter().any(|nic| is_on(socket, nic))));
        let is_near = |nic: &usize| best.contains(nic) || sockets.iter().any(|socket| is_on(socket, nic));
        Self { names, near: all.iter().copied().filter(is_near).collect(), best, all }
    }

    /// The next best NICs stand in for those that refuse the memory, unless all do.
    pub fn without(&self, refusers: NicSet) -> Self {
        let accepting = |nics: &[usize]| {
            Vec::from_iter(nics.iter().copied().filter(|&nic| only_nic(nic) & refusers == 0))
        };
        let unlisted = accepting(&Vec::from_iter(0..self.names.len().min(NICS_MAX)));
        if unlisted.is_empty() {
            return self.clone();
        }
        let all = or(accepting(&self.all), &unlisted);
        let near = or(accepting(&self.near), &all);
        Self { names: self.names, best: or(accepting(&self.best), &near), near, all }
    }
}

/// Our NICs in `refusers` come last, as they would have to bounce. With `keeps_to_rails`, so do all pairs of NICs
/// that are not namesakes. `turn` differs between peers, so that their small transfers do not all take one NIC.
pub fn rank(ours: &Side, refusers: NicSet, theirs: &Side, keeps_to_rails: bool, turn: usize) -> Ranks {
    let is_twin = |(near, far): Pair| ours.names[near] == theirs.names[far];
    let pairs = |near: &[usize], far: &[usize]| matching(near, far, is_twin, turn);
    let twins = |pairs: Vec<Pair>| Vec::from_iter(pairs.into_iter().filter(|&pair| is_twin(pair)));
    let next = |far| {
        let place = theirs.all.iter().position(|&other| other == far).unwrap_or(0);
        theirs.all[(place + 1) % theirs.all.len()]
    };
    let (mut along_rails, mut ranks) = (Ranks::new(), Ranks::new());
    for ours in [&ours.without(refusers), ours] {
        let (namesakes, wide) = (twins(pairs(&ours.best, &theirs.all)), pairs(&ours.all, &theirs.all));
        let crossed = wide.iter().map(|&(near, far)| (near, next(far))).collect();
        let own = [
            pairs(&ours.best, &theirs.best),
            twins(pairs(&ours.best, &theirs.near)),
            pairs(&ours.near, &theirs.near),
            namesakes.clone(),
            wide,
            crossed,
        ];
        if keeps_to_rails {
            along_rails.extend([namesakes].into_iter().chain(own.clone().map(twins)));
        }
        ranks.extend(own);
    }
    let mut seen = Vec::new();
    along_rails.extend(ranks);
    along_rails.retain_mut(|pairs| {
        pairs.retain(|pair| (!seen.contains(pair)).then(|| seen.push(*pair)).is_some());
        !pairs.is_empty()
    });
    along_rails
}

/// For a peer of whose paths nothing is known: each of our NICs with one of the peer's, best first.
pub fn pairs_by_name(ours: &[&str], peer: &SegmentMetadata, turn: usize) -> Vec<(usize, String)> {
    let theirs: Vec<_> = peer.devices.iter().map(|device| device.name.as_str()).collect();
    let any = |names| Side::new(names, &Topology::default(), 0);
    let pairs = rank(&any(ours), 0, &any(&theirs), false, turn).into_iter().flatten();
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

    /// All NICs, and the two lists of a location. Each NIC is one letter, and `abcd` and `efgh` are two sockets.
    type End<'a> = (&'a str, &'a str, &'a str);

    fn ranks_with(ends: [End; 2], refusers: [NicSet; 2], keeps_to_rails: bool, turn: usize) -> String {
        let names = ends.map(|end| end.0.split_inclusive(|_| true).collect::<Vec<_>>());
        let side = |end: usize| {
            let list = |names: &str| names.chars().map(String::from).collect();
            let entry = |key: &str, preferred, others| (key.into(), Choice(list(preferred), list(others)));
            let mut matrix = vec![entry("a location", ends[end].1, ends[end].2)];
            if ends[end].0.len() == 8 {
                matrix.extend([entry("cpu:0", "abcd", "efgh"), entry("cpu:1", "efgh", "abcd")]);
            }
            Side::new(&names[end], &Topology(matrix.into_iter().collect()), 0)
        };
        let ranks = rank(&side(0), refusers[0], &side(1).without(refusers[1]), keeps_to_rails, turn);
        let show = |&(near, far): &Pair| [names[0][near], names[1][far]].concat();
        Vec::from_iter(ranks.iter().map(|pairs| Vec::from_iter(pairs.iter().map(show)).join(" "))).join(", ")
    }

    fn ranks(ours: End, theirs: End, turn: usize) -> String {
        ranks_with([ours, theirs], [0, 0], false, turn)
    }

    const ALL: &str = "abcdefgh";
    const GPU_0: End = (ALL, "a", "bcdefgh");
    const GPU_3: End = (ALL, "d", "abcefgh");
    const GPU_7: End = (ALL, "h", "abcdefg");

    #[test]
    fn preferred_nics_come_first_and_twins_go_together() {
        let (near_ab, near_cd) = (("abcd", "ab", "cd"), ("dcba", "cd", "ab"));
        assert_eq!(ranks(near_ab, near_ab, 0), "aa bb, cc dd, ab bc cd da");
        assert!(ranks(near_ab, near_ab, 1).starts_with("bb aa,"));
        assert_eq!(ranks(near_ab, near_cd, 0), "ad bc, aa bb, cc dd, ba cb dc");
        assert!(ranks(near_ab, ("abcd", "bc", "ad"), 0).starts_with("bb ac,"));
    }

    #[test]
    fn every_listed_nic_is_used_and_no_other() {
        assert_eq!(ranks(("a", "a", ""), ("xyz", "", "xz"), 0), "ax az");
        assert_eq!(ranks(("abc", "b", "c"), ("x", "", ""), 0), "bx, cx");
        // A matrix that names none of the NICs says nothing.
        assert_eq!(ranks(("ab", "q", ""), ("ab", "", ""), 0), "aa bb, ab ba");
    }

    #[test]
    fn the_namesake_and_then_the_socket_come_before_a_far_nic() {
        assert_eq!(ranks(GPU_0, GPU_3, 0), "ad, aa, bb cc dd, ee ff gg hh, ab bc cd de ef fg gh ha");
        assert_eq!(
            ranks(GPU_0, GPU_7, 0),
            "ah, ae bf cg dh, aa, bb cc dd ee ff gg hh, ab bc cd de ef fg gh ha"
        );
    }

    #[test]
    fn on_isolated_rails_every_pair_of_namesakes_comes_before_any_other() {
        let ranks = |ends, refusers| ranks_with(ends, refusers, true, 0);
        assert!(ranks([GPU_0, GPU_3], [0, 0]).starts_with("aa, bb cc dd, ee ff gg hh, ad, "));
        assert!(ranks([GPU_0, GPU_7], [0, 0]).starts_with("aa, bb cc dd ee ff gg hh, ah, "));
        assert!(ranks([GPU_0, GPU_3], [!1, !8]).starts_with("dd, ad, "));
        assert_eq!(ranks([("ab", "a", "b"), ("xy", "y", "x")], [0, 0]), "ay, ax by, bx");
    }

    #[test]
    fn a_nic_that_refuses_is_our_last_resort_and_never_the_peers() {
        let (both, only_a) = (("abc", "a", "bc"), ("abc", "a", ""));
        assert_eq!(ranks_with([both, both], [0b001, 0b100], false, 0), "ba ca, bb, cb, aa, ab");
        assert!(ranks_with([GPU_0, GPU_0], [1, 1], false, 0).starts_with("bb cc dd, ee ff gg hh, "));
        assert_eq!(ranks_with([only_a, only_a], [0b111, 0b011], false, 0), "ac");
    }
}
