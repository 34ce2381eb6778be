//! What the kernel says of itself.

/// A file of /sys or /proc, without its line end.
pub fn read(path: impl AsRef<std::path::Path>) -> Option<String> {
    std::fs::read_to_string(path).ok().map(|text| text.trim().to_owned())
}
