//! The variables that say how much to log. Apart from the settings, because reading those may log.

use log::LevelFilter;

use super::error::Result;
use super::variables::{Source, environment};

/// `WEIR_LOG`, else Mooncake's variable, else information for `MC_TE_METRIC`. `None` if nothing asks for a level.
pub fn log_level() -> Result<Option<LevelFilter>> {
    level_of_log(&Source::new(&environment))
}

pub(super) fn level_of_log(source: &Source<'_>) -> Result<Option<LevelFilter>> {
    const LEVELS: &str = "off, error, warning, info, debug or trace";
    let parse = |text: &str| text.to_ascii_lowercase().replace("warning", "warn").parse().ok();
    let implied = logs_metrics(source).then_some(LevelFilter::Info);
    let default = if implied.is_some() { "info" } else { "warning" };
    let mooncakes = || source.lenient("MC_LOG_LEVEL", LEVELS, default, parse, |_| None);
    Ok(source.parsed("WEIR_LOG", LEVELS, parse)?.or_else(mooncakes).or(implied))
}

/// As in Mooncake, any value that does not mean on means off.
pub(super) fn logs_metrics(source: &Source<'_>) -> bool {
    source.switch("MC_TE_METRIC") == Ok(Some(true))
}
