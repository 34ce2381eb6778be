//! `weir keygen`: a new secret for `WEIR_KEY_FILE`.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::json;

use crate::base::error::printable;
use crate::base::sys;
use crate::tool::failure::{Result, failure};
use crate::tool::output::{self, Format};

pub const ABOUT: &str = "\
Make a secret for WEIR_KEY_FILE

Engines that hold the same key admit each other, and encrypt their TCP
connections. Make the key once, and copy the file to every host.";

pub const AFTER_HELP: &str = "\
Examples:
  weir keygen weir.key              # only its owner can read the file
  weir keygen weir.key --replace    # running engines change over to the new key
  weir keygen | kubectl create secret generic weir --from-file=key=/dev/stdin

Exit codes:
  0  the key was made
  1  the file exists, or cannot be written
  2  bad usage";

#[derive(Args)]
pub struct Options {
    /// Where to write the key [default: standard output]
    #[arg(value_name = "FILE")]
    file: Option<PathBuf>,

    /// Replace the file in one step, and keep its owner and permissions
    #[arg(long, requires = "file")]
    replace: bool,
}

pub fn run(options: &Options, format: Format) -> Result<()> {
    let secret =
        sys::secret_random().map_err(|why| failure!(Failed, "the kernel gives no random bytes: {why}"))?;
    let key = BASE64_STANDARD.encode(secret);
    let Some(path) = options.file.as_deref().filter(|path| *path != Path::new("-")) else {
        return if format == Format::Json { output::json(&json!({"key": key})) } else { output::line(&key) };
    };
    let written =
        if options.replace && path.exists() { replace(path, &key) } else { create(path, &key).map(drop) };
    let path = written.and_then(|()| std::path::absolute(path)).map_err(|why| match why.kind() {
        io::ErrorKind::AlreadyExists => {
            failure!(Failed, "{path:?} exists; choose another name, or add --replace to give it a new key")
        }
        _ => failure!(Failed, "cannot write {path:?}: {why}; choose a folder that you can write to"),
    })?;
    let path = path.to_string_lossy();
    if format == Format::Json {
        return output::json(&json!({"file": path}));
    }
    output::line("# Copy the file to every host, and start each engine after:")?;
    output::line(&printable(&format!("export WEIR_KEY_FILE='{}'", path.replace('\'', r"'\''"))))
}

fn create(path: &Path, key: &str) -> io::Result<File> {
    let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
    let written = file.write_all(format!("{key}\n").as_bytes()).and_then(|()| file.sync_all());
    written.map(|()| file).inspect_err(|_| _ = fs::remove_file(path))
}

/// An engine that reads the file meanwhile sees the old key or the new.
fn replace(path: &Path, key: &str) -> io::Result<()> {
    let (path, old) = (path.canonicalize()?, path.metadata()?);
    if !old.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    let beside = path.with_added_extension(format!("{:x}", sys::random()));
    let file = create(&beside, key)?;
    fchown(&file, Some(old.uid()), Some(old.gid()))
        .and_then(|()| file.set_permissions(old.permissions()))
        .and_then(|()| fs::rename(&beside, &path))
        .inspect_err(|_| _ = fs::remove_file(&beside))
}
