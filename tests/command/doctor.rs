//! `weir doctor`, as far as it needs no NIC. tests/soft_roce has the rest.

use serde_json::Value;

use super::{CUDA, json, run, weir};

/// The level and the fix of the finding that has these words.
fn finding<'a>(report: &'a Value, words: &str) -> (&'a str, &'a str) {
    let findings = report["findings"].as_array().unwrap();
    let found = findings.iter().find(|finding| finding["found"].as_str().unwrap().contains(words));
    let found = found.unwrap_or_else(|| panic!("nothing about {words} in {report}"));
    (found["level"].as_str().unwrap(), found["fix"].as_str().unwrap_or_default())
}

#[test]
fn every_bad_setting_is_found_in_one_run_with_its_fix() {
    let variables = [
        ("WEIR_CQ_DEPTH", "deep"),
        ("MC_MTU", "1500"),
        ("MC_CUSTOM_TOPO_JSON", "/nonexistent"),
        ("WEIR_KEY_FILE", "/nonexistent"),
        ("MC_TRANSFER_TIMOUT", "5"),
        ("MC_FORCE_TCP", "0"),
        ("MC_RETRY_CNT", "9"),
        ("MC_REDIS_PASSWORD", "hunter2"),
        ("MC_STORE_MEMCPY", "1"),
        ("MC_TE_METRIC", "enabled"),
    ];
    let report = json(1, weir("doctor").envs(variables));
    for (words, level, fix) in [
        ("WEIR_CQ_DEPTH", "fail", "set it to a whole number"),
        ("MC_MTU is \"1500\", so Weir uses 4096", "warn", "set it to 512"),
        ("MC_CUSTOM_TOPO_JSON is", "warn", "check the path"),
        ("WEIR_KEY_FILE", "fail", " "),
        ("MC_TRANSFER_TIMOUT", "warn", "MC_TRANSFER_TIMEOUT"),
        ("any value turns it on", "warn", "unset"),
        ("MC_RETRY_CNT has no effect", "note", "unset"),
        ("which means off", "warn", "set it to 1"),
        ("through shared memory", "ok", ""),
    ] {
        let found = finding(&report, words);
        assert!(found.0 == level && found.1.contains(fix), "{words}: {found:?}");
    }
    assert!(!["hunter2", "MC_STORE_MEMCPY"].iter().any(|word| report.to_string().contains(word)), "{report}");
}

#[test]
fn it_says_whom_the_settings_admit() {
    for (allow, words, level) in [
        (None, "admit only user ", "note"),
        (Some("private"), "every user at 10.0.0.0/8; 172.16.0.0/12", "note"),
        (Some("10.1.2.3 subnet"), "10.1.2.3; the subnets of", "note"),
        (Some("all"), "every user at 0.0.0.0/0", "warn"),
    ] {
        let output = weir("doctor --json").envs(allow.map(|allow| ("WEIR_ALLOW", allow))).output().unwrap();
        assert_eq!(finding(&serde_json::from_slice(&output.stdout).unwrap(), words).0, level);
    }
}

#[test]
fn with_shared_memory_off_the_trial_takes_tcp() {
    let output = weir("doctor --json").env("WEIR_SAME_HOST", "off").output().unwrap();
    assert_eq!(finding(&serde_json::from_slice(&output.stdout).unwrap(), "1 MiB over TCP").0, "ok");
}

#[test]
fn it_tries_the_directory_for_other_pods() {
    let output = weir("doctor --json").output().unwrap();
    assert_eq!(finding(&serde_json::from_slice(&output.stdout).unwrap(), "mount this /dev/shm").0, "ok");
    let output = weir("doctor --json").env("WEIR_SOCKET_DIR", "/nonexistent").output().unwrap();
    let report = serde_json::from_slice(&output.stdout).unwrap();
    let (level, fix) = finding(&report, "over TCP: cannot make a socket in /nonexistent: No such file");
    assert!(level == "warn" && fix.starts_with("set WEIR_SOCKET_DIR to"), "{report}");
}

#[test]
fn the_exit_code_follows_the_findings() {
    // Whatever this machine has, the filter draws a warning.
    let report: Value = serde_json::from_slice(&weir("doctor --json").output().unwrap().stdout).unwrap();
    assert_eq!(finding(&report, "MC_TE_FILTERS names none").0, "warn");
    let (out, _) = run(i32::from(report["failures"] != 0), &mut weir("doctor"));
    assert!(out.contains("fix: "), "{out}");
    assert_eq!(json(1, &mut weir("doctor --strict"))["ok"], false);
}

#[test]
fn a_device_runtime_that_lacks_a_call_fails() {
    let folder = format!("{}/doctor-{}", env!("CARGO_TARGET_TMPDIR"), std::process::id());
    std::fs::create_dir_all(&folder).unwrap();
    for file in ["libcuda.so.1", "libascendcl.so"] {
        let empty = ["-shared", "-x", "c", "/dev/null", "-o", &format!("{folder}/{file}")];
        run(0, std::process::Command::new("cc").args(empty));
    }
    let report = json(1, weir("doctor").env("LD_LIBRARY_PATH", &folder));
    std::fs::remove_dir_all(&folder).unwrap();
    assert!(finding(&report, "libcuda.so.1 has no cu").1.contains("NVIDIA driver"));
    assert!(finding(&report, "libascendcl.so has no acl").1.contains("CANN"));
}

#[test]
fn each_gpu_says_whether_a_ring_is_used() {
    for (fault, words, level) in [
        ("", "the GPU ring is used", "ok"),
        ("cuMemCreate", "the GPU ring is not used: cuda:1: cuMemCreate failed", "note"),
        ("private", "the GPU ring is not used: wrong bytes", "warn"),
    ] {
        let variables =
            [("LD_LIBRARY_PATH", &**CUDA), ("CUDA_DOUBLE_SHARING", fault), ("WEIR_GPU_RING", "on")];
        assert_eq!(finding(&json(0, weir("doctor").envs(variables)), words).0, level);
    }
}

#[test]
fn each_gpu_says_whether_the_copy_kernel_is_used() {
    for (behaviour, words, level) in [
        ("right", "the copy kernel is used", "ok"),
        ("old_driver", "the copy kernel is not used: cuda:1: cuModuleLoadData failed", "note"),
        ("wrong", "the copy kernel is not used: it copied wrong bytes", "warn"),
    ] {
        let variables =
            [("LD_LIBRARY_PATH", &**CUDA), ("CUDA_DOUBLE_KERNEL", behaviour), ("WEIR_GPU_KERNEL", "on")];
        let report = json(0, weir("doctor").envs(variables));
        assert_eq!(finding(&report, words).0, level);
        assert_eq!(report.to_string().matches("the copy kernel is").count(), 2, "{report}");
    }
}
