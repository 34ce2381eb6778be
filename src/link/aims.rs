//! Which of the target's registrations a job means, for links on which the target cannot check that.
//!
//! A job that has moved bytes in a region meant that region. If the peer has since registered the
//! address again, the rest of the job must not follow it there, on any lane. So the pieces of a job
//! share one record, and each burst claims its regions before it is posted.

use std::collections::BTreeMap;

use super::remote::{RemoteMap, RemoteRegion};
use crate::wire::stream::HORIZON_OF_REQUEST;

#[derive(Default)]
pub struct Aims {
    /// By start. They do not overlap.
    claims: BTreeMap<u64, Claim>,
    /// Once a piece has gone to the stream: the newest generation that the job can mean.
    horizon: Option<u64>,
}

struct Claim {
    end: u64,
    registration: u64,
    bursts_out: u32,
    has_landed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Conflict {
    /// The job means another registration of these addresses.
    Settled,
    /// Whether it does depends on a burst that is still out.
    Open,
}

impl Aims {
    /// Each success is followed by one `release`, with the start of the whole registration.
    pub fn claim(&mut self, region: &RemoteRegion) -> Result<(), Conflict> {
        let RemoteRegion { whole: (start, end), registration, .. } = *region;
        if self.horizon.is_some_and(|horizon| registration > horizon) {
            return Err(Conflict::Settled);
        }
        while let Some((&other, claim)) =
            self.claims.range_mut(..end).next_back().filter(|(_, claim)| claim.end > start)
        {
            if (other, claim.end, claim.registration) == (start, end, registration) {
                claim.bursts_out += 1;
                return Ok(());
            } else if claim.has_landed {
                return Err(Conflict::Settled);
            } else if claim.bursts_out > 0 {
                return Err(Conflict::Open);
            }
            self.claims.remove(&other);
        }
        self.claims.insert(start, Claim { end, registration, bursts_out: 1, has_landed: false });
        Ok(())
    }

    pub fn release(&mut self, start: u64, has_landed: bool) {
        let claim = self.claims.get_mut(&start).expect("a claim stays while it has a burst out");
        claim.bursts_out -= 1;
        claim.has_landed |= has_landed;
    }

    /// Whether anything of the job has been posted to one of these regions.
    pub fn touches(&self, regions: &RemoteMap) -> bool {
        self.claims
            .iter()
            .any(|(&start, claim)| regions.overlapping(start, claim.end - start).next().is_some())
    }

    /// The ranges, in order, of the regions that the job means and `map` lacks.
    pub fn lost_in(&self, map: &RemoteMap) -> Vec<(u64, u64)> {
        let is_lost = |&(&start, claim): &(&u64, &Claim)| {
            let listed = map.locate(start, 1, 0).map(|region| (region.whole, region.registration));
            claim.has_landed && listed != Some(((start, claim.end), claim.registration))
        };
        self.claims.iter().filter(is_lost).map(|(&start, claim)| (start, claim.end)).collect()
    }

    /// Gives the horizon for a piece that goes on over the stream. `map` is from after the submit.
    pub fn seal(&mut self, map: &RemoteMap) -> u64 {
        *self.horizon.get_or_insert_with(|| map.newest_registration().min(HORIZON_OF_REQUEST - 1))
    }
}
