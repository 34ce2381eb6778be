//! Meeting an engine that speaks another version of the stream. Each takes the other for stock Mooncake.

use super::Engine;
use crate::base::error::{Result, error};
use crate::wire::metadata::SegmentMetadata;
use crate::wire::stream::VERSION;

impl Engine {
    /// Fails if the two cannot work together. `peer` describes a caller, or an engine that this one has looked up.
    pub(super) fn check_version(&self, peer: &SegmentMetadata) -> Result<()> {
        let Some(theirs) = peer.other_version() else { return Ok(()) };
        let (own, name) = (&self.own.name, &peer.name);
        let differ =
            format!("{own} has version {VERSION} of the Weir stream, and {name:.512} has version {theirs}");
        // The key does not cover Mooncake's data port.
        if self.settings.key.is_some() {
            return Err(error!(Denied, "{differ}; engines with WEIR_KEY_FILE must be upgraded together"));
        }
        self.other_version_logged.call_once(|| {
            log::warn!(
                "{differ}, so each treats the other as stock Mooncake: transfers are slower, and a failed write may \
                 still land. Upgrade them all to one release (logged once)"
            );
        });
        Ok(())
    }
}
