//! The shared secret of `WEIR_KEY_FILE`.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use ring::hkdf::{HKDF_SHA256, Salt};

use super::error::{Error, Result, error};
use super::sys;

const KEY_MIN_BYTES: usize = 16;
const FILE_MAX_BYTES: usize = 4096;
const CURE: &str = "make one with `weir keygen FILE`, and copy it to every peer";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KeyFile {
    /// Absolute, because the process may change its folder.
    pub path: PathBuf,
    /// As it was at first.
    pub key: Key,
    /// Who may replace it. `None` for a pipe, and for a path that names an open file by its number.
    keepers: Option<BTreeSet<u32>>,
}

#[derive(Clone, PartialEq, Eq)]
pub struct Key(Vec<u8>);

impl std::fmt::Debug for Key {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        out.write_str("***")
    }
}

/// The value is not quoted, in case it is the key itself.
fn unreadable(why: io::Error) -> Error {
    match why.raw_os_error() {
        Some(libc::EMFILE) => error!(Limit, "cannot read WEIR_KEY_FILE: {why}; raise `ulimit -n`"),
        _ => {
            error!(Invalid, "cannot read WEIR_KEY_FILE: {why}; give it the path of a file that holds the key")
        }
    }
}

/// Of the file, and of each folder and link on its path.
fn owners(path: &Path, file: &File) -> io::Result<BTreeSet<u32>> {
    let steps = path.ancestors().map(Path::symlink_metadata);
    steps.chain([file.metadata()]).map(|step| Ok(step?.uid())).collect()
}

fn read(path: &Path, file: &File) -> Result<Key> {
    let mut bytes = Vec::new();
    file.take(FILE_MAX_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
    Key::parse(&bytes).map_err(|why| why.context(format_args!("WEIR_KEY_FILE {path:?}")))
}

impl KeyFile {
    pub fn load(path: &str) -> Result<Self> {
        if path.is_empty() {
            return Err(error!(
                Invalid,
                "WEIR_KEY_FILE is set but empty; unset it, or give it a file's path"
            ));
        }
        let path = std::path::absolute(path).map_err(unreadable)?;
        let file = File::open(&path).map_err(unreadable)?;
        let is_by_number = ["/proc", "/dev/fd", "/dev/stdin"].iter().any(|start| path.starts_with(start));
        let may_change = !is_by_number && file.metadata().map_err(unreadable)?.is_file();
        let keepers = may_change.then(|| owners(&path, &file)).transpose().map_err(unreadable)?;
        Ok(Self { key: read(&path, &file)?, path, keepers })
    }

    pub fn may_change(&self) -> bool {
        self.keepers.is_some()
    }

    /// The key that is there now, and how long ago the file or its link changed.
    pub fn read_again(&self) -> Result<(Key, Duration)> {
        let open = || File::options().read(true).custom_flags(libc::O_NONBLOCK).open(&self.path);
        let file = File::from(sys::open(open).map_err(unreadable)?);
        // A file that has been deleted from a shared folder leaves its name to anybody.
        let is_keeper = |user: &u32| {
            [0, nix::unistd::geteuid().as_raw()].contains(user)
                || self.keepers.iter().flatten().any(|own| own == user)
        };
        if let Some(user) =
            owners(&self.path, &file).map_err(unreadable)?.iter().find(|user| !is_keeper(user))
        {
            let path = &self.path;
            return Err(error!(
                Invalid,
                "WEIR_KEY_FILE {path:?} now belongs to user {user}; give it its old owner"
            ));
        }
        let changed = |status: std::fs::Metadata| {
            SystemTime::UNIX_EPOCH + Duration::new(status.ctime().max(0) as u64, status.ctime_nsec() as u32)
        };
        let changed =
            [file.metadata(), self.path.symlink_metadata()].into_iter().flatten().map(changed).max();
        Ok((read(&self.path, &file)?, changed.and_then(|time| time.elapsed().ok()).unwrap_or_default()))
    }
}

impl Key {
    /// Text is the same key however an editor has saved it. Any other file is the key as it is.
    pub fn parse(file: &[u8]) -> Result<Self> {
        let (text, _, is_binary) = encoding_rs::UTF_8.decode(file);
        let key = if is_binary { file.to_vec() } else { tidy(&text).into_bytes() };
        if file.len() > FILE_MAX_BYTES {
            Err(error!(Invalid, "it has over {FILE_MAX_BYTES} bytes, so it is no key; {CURE}"))
        } else if key.len() < KEY_MIN_BYTES {
            Err(error!(Invalid, "the key has {} bytes, and needs {KEY_MIN_BYTES}; {CURE}", key.len()))
        } else {
            Ok(Self(key))
        }
    }

    /// A secret that tells nothing of the key, or of the one for any other `purpose`.
    pub fn derive(&self, purpose: &str) -> [u8; 32] {
        let (mut secret, extracted) = ([0; 32], Salt::new(HKDF_SHA256, b"weir tls 1").extract(&self.0));
        let filled =
            extracted.expand(&[purpose.as_bytes()], HKDF_SHA256).and_then(|bytes| bytes.fill(&mut secret));
        filled.map(|()| secret).expect("SHA-256 has 32 bytes")
    }
}

fn tidy(text: &str) -> String {
    let text: String = text.chars().filter(|&one| !one.is_whitespace() && one != '\u{feff}').collect();
    let unquoted = ['"', '\''].iter().find_map(|&quote| text.strip_prefix(quote)?.strip_suffix(quote));
    unquoted.unwrap_or(&text).to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_editor_does_not_change_the_key() {
        let key = Key::parse(b"0123456789abcdef").unwrap();
        let wide: Vec<u8> =
            "\u{feff}0123456789abcdef\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in [&b"\xef\xbb\xbf0123456789abcdef\r\n"[..], b" \"01234567\n89abcdef\" \n\n", &wide] {
            assert_eq!(Key::parse(file).unwrap(), key);
        }
        assert_ne!(Key::parse(b"0123456789ABCDEF").unwrap(), key);
        assert_eq!(Key::parse(b"\xff123456789abcde\n").unwrap().0, b"\xff123456789abcde\n");
        for binary in [&b"\xff\xfe0123456789abcde"[..], b"\xfe\xff\xd8\x000123456789abcd"] {
            assert_eq!(Key::parse(binary).unwrap().0, binary);
        }
        assert_eq!(format!("{key:?}"), "***");
    }

    #[test]
    fn a_file_that_is_no_key_is_refused() {
        assert!(Key::parse(b"0123456789abcde \n").unwrap_err().message().contains("15 bytes"));
        for path in ["", "/dev/null", "/dev/zero", "/", "hunter2"] {
            let why = KeyFile::load(path).unwrap_err();
            assert!(why.message().contains("WEIR_KEY_FILE") && !why.message().contains("hunter2"), "{why}");
        }
    }
}
