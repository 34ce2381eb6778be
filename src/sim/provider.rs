//! The two kinds of NIC, and how they differ.

use std::time::Duration;

use super::dice::Dice;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Provider {
    /// A send-queue slot frees when a completion at or after it is polled. Destroying a QP purges its
    /// completions. An overrun fails every QP. The key that was freed last is the next to be given out. A write is
    /// acknowledged before it is in memory. Requests take time on a port.
    Mlx5,
    /// A slot frees when its work finishes. Completions outlive their QP. An overrun only drops them.
    Rxe,
}

impl Provider {
    /// `None` lets each seed choose, NIC by NIC.
    pub fn named(name: &str) -> Option<Self> {
        match name {
            "mlx5" => Some(Self::Mlx5),
            "rxe" => Some(Self::Rxe),
            "mixed" | "" => None,
            _ => panic!("a NIC is mlx5, rxe or mixed, not {name:?}"),
        }
    }

    /// How long it keeps sending to a peer that is silent.
    pub fn retry_limit(self, dice: &Dice) -> Duration {
        let choices: &[u64] = if self == Self::Mlx5 { &[4000, 7000] } else { &[1, 20, 400] };
        Duration::from_millis(dice.pick(choices))
    }

    /// For each step that makes, changes or destroys something.
    pub fn command_time(self) -> Duration {
        Duration::from_millis((self == Self::Mlx5).into())
    }

    /// What its port says.
    pub fn speed_gbps(self) -> f64 {
        if self == Self::Mlx5 { 400.0 } else { 2.5 }
    }
}
