//! Whom the settings admit, and what they encrypt.

use std::os::unix::fs::PermissionsExt;

use crate::base::allow::Allow;
use crate::base::settings::Settings;
use crate::base::sys;
use crate::tool::finding::{Finding, Level};

const SUBJECT: &str = "access";

/// In words that can follow "and".
fn describe(allow: &Allow) -> String {
    let mut parts = allow.entries.clone();
    if allow.subnet {
        let own = sys::interface_addresses()
            .into_iter()
            .filter(|own| !own.is_link_local() && !own.net.addr().is_loopback());
        let own = Vec::from_iter(own.map(|own| format!("{} on {}", own.net.trunc(), own.interface)));
        let own = if own.is_empty() { "none".into() } else { own.join(", ") };
        parts.push(format!(
            "the subnets of an engine's own address and of its RDMA NICs (this host has {own})"
        ));
    }
    format!("every user at {}", parts.join("; "))
}

pub fn check(settings: &Settings) -> Vec<Finding> {
    let own = format!("user {} on this host", nix::unistd::geteuid());
    let by_address = match &settings.allow {
        Some(allow) => format!("{own}, the hosts that they dial, and {}", describe(allow)),
        None => format!("only {own}, and the hosts that they dial"),
    };
    let Some(file) = &settings.key else {
        let (level, fix) = match &settings.allow {
            None => (
                Level::Note,
                "for a cluster, export WEIR_ALLOW=subnet, or set WEIR_KEY_FILE (see `weir keygen`)",
            ),
            Some(allow) if allow.is_everyone() => (Level::Warn, "narrow WEIR_ALLOW, or set WEIR_KEY_FILE"),
            Some(_) => (Level::Note, "to encrypt TCP, set WEIR_KEY_FILE (see `weir keygen`)"),
        };
        return vec![Finding::new(
            level,
            SUBJECT,
            format!("engines admit {by_address}. Nothing is encrypted"),
            fix,
        )];
    };
    let whom = match settings.allow {
        Some(_) => format!("holders of the key among {by_address}"),
        None => "whoever holds the key, from any address".into(),
    };
    let rdma =
        if settings.encrypts_all { "RDMA is not used" } else { "RDMA payload is not (see WEIR_ENCRYPT)" };
    let mut findings =
        vec![Finding::ok(SUBJECT, format!("engines admit {whom}. TCP is encrypted, and {rdma}"))];
    if file.path.metadata().is_ok_and(|file| file.permissions().mode() & 0o004 != 0) {
        let found = format!("every user can read the key in {}", file.path.display());
        findings.push(Finding::new(Level::Warn, SUBJECT, found, "`chmod o-r` the file"));
    }
    findings
}
