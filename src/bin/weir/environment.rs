//! The engine's variables: those that a measurement must drop, and those that it must own up to.

use std::env;

/// These choose the link, or would make an engine listen beyond loopback or refuse it.
const IGNORED: [&str; 4] = ["MC_FORCE_TCP", "WEIR_ALLOW", "WEIR_BIND", "WEIR_SAME_HOST"];

/// The names of the variables that the user had set. Values are left out, as some are passwords.
pub struct Variables {
    pub ignored: Vec<String>,
    /// Kept, because a NIC may need them. They can change the figures.
    pub kept: Vec<String>,
}

/// Changes this process's environment, which its children inherit.
///
/// # Safety
/// The process has one thread.
pub unsafe fn prepare() -> Variables {
    let mut names: Vec<String> = env::vars_os()
        .filter_map(|(name, _)| name.into_string().ok())
        .filter(|name| name.starts_with("MC_") || name.starts_with("WEIR_") || name == "NCCL_IB_GID_INDEX")
        .collect();
    names.sort();
    let (ignored, kept) = names.into_iter().partition(|name| IGNORED.contains(&name.as_str()));
    // SAFETY: with one thread, nothing reads the environment meanwhile.
    unsafe {
        IGNORED.iter().for_each(|name| env::remove_var(name));
        // The engine warns of each call that fails, and the command would then say it again.
        if env::var_os("WEIR_LOG").is_none() {
            env::set_var("WEIR_LOG", "error");
        }
    }
    Variables { ignored, kept }
}
