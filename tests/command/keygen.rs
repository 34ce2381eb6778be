//! `weir keygen`.

use std::os::unix::fs::PermissionsExt;

use super::{json, run, weir};

#[test]
fn a_key_is_new_private_usable_and_replaced_only_when_asked() {
    let path = format!("{}/it's-{}.key", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    let (read, mode) = (
        || std::fs::read_to_string(&path).unwrap(),
        || std::fs::metadata(&path).unwrap().permissions().mode() & 0o777,
    );
    let (advice, _) = run(0, weir("keygen").arg(&path));
    let exported =
        run(0, std::process::Command::new("sh").args(["-c", &format!("{advice}printenv WEIR_KEY_FILE")]));
    assert_eq!((exported.0.trim(), mode()), (&*path, 0o600));
    let first = read();
    assert!(first.trim().len() == 44 && !advice.contains(first.trim()));
    assert!(run(1, weir("keygen").arg(&path)).1.contains("--replace") && read() == first);

    std::fs::set_permissions(&path, PermissionsExt::from_mode(0o640)).unwrap();
    assert_eq!(json(0, weir("keygen --replace").arg(&path))["file"], path);
    assert!(read() != first && mode() == 0o640);
    let report = weir("doctor").env("WEIR_KEY_FILE", &path).arg("--json").output().unwrap().stdout;
    assert!(String::from_utf8(report).unwrap().contains("admit whoever holds the key"));
    std::fs::remove_file(&path).unwrap();

    let printed = [(); 2].map(|()| run(0, &mut weir("keygen")).0);
    assert!(printed[0] != printed[1] && printed[0].trim().len() == 44);
    assert!(run(1, &mut weir("keygen /nonexistent/key")).1.contains("cannot write"));
    assert!(run(1, &mut weir("keygen --replace /dev/null")).1.contains("not a regular file"));
}
