//! `weir bench --memory cuda`, on the double of the CUDA driver.

use std::process::Command;

use super::bench::rows;
use super::peers::Server;
use super::{CUDA, json, run, weir};

fn bench(arguments: &str) -> Command {
    let mut command = weir(&format!("bench --model llama3-8b --tp 8 --tokens 32 --rounds 1 {arguments}"));
    command.env("LD_LIBRARY_PATH", &*CUDA);
    command
}

#[test]
fn a_cache_moves_between_gpus_and_has_a_limit() {
    let (out, err) = run(0, &mut bench("--memory cuda --peer-memory cuda:1 --link shm"));
    assert_eq!(rows(&out), ["shm read", "shm write"]);
    assert!(out.contains("In cuda:0 memory here, and cuda:1 memory in the peer"), "{out}");
    assert!(out.contains("One cuMemcpy of 512 KiB") && out.contains("Every byte was checked"), "{out}");
    assert_eq!(err, "", "the driver refused nothing");
}

#[test]
fn a_byte_that_the_gpu_loses_is_caught_on_either_side() {
    for arguments in ["--memory cuda:1 --peer-memory host --op read", "--peer-memory cuda:1 --op write"] {
        let mut command = bench(&format!("{arguments} --link tcp"));
        let (_, err) = run(4, command.env("CUDA_DOUBLE_FAULTS", "lose").env("WEIR_GPU_KERNEL", "off"));
        assert!(err.contains("is wrong in 1 of 4096 bytes"), "{err}");
    }
}

#[test]
fn a_server_lends_gpu_memory_and_outlives_a_wish_for_a_gpu_that_it_lacks() {
    let mut server = Server::weir(&[("LD_LIBRARY_PATH", &CUDA)]);
    let on_server = format!("--peer {} --link tcp --op write --memory cuda", server.name());
    let (_, err) = run(3, &mut bench(&format!("{on_server} --peer-memory cuda:2")));
    assert!(err.contains("in the peer: cuda:2: CUDA sees only 2 GPUs"), "{err}");
    assert!(server.next()["memory"] == "cuda:2" && server.next()["failure"].is_string());

    let report = json(0, &mut bench(&on_server));
    assert!(server.next()["memory"] == "cuda:0" && server.next()["failure"].is_null());
    assert!(report["peer_memory"] == "cuda:0" && report["rows"][0]["link"] == "tcp", "{report}");
    assert!(report["limit"]["bytes"] == report["bytes"] && report["limit"]["to_host"].is_u64(), "{report}");
}

#[test]
fn a_missing_gpu_is_named_before_anything_is_measured() {
    let mut without = weir("bench --tokens 1 --memory cuda");
    without.env("CUDA_VISIBLE_DEVICES", "");
    for (mut command, code, cause) in [
        (without, 3, "use --memory host"),
        (bench("--peer-memory cuda:2"), 3, "cuda:2: CUDA sees only 2 GPUs"),
        (bench("--memory cuda:-1"), 2, "use host, cuda or cuda:N"),
    ] {
        let (out, err) = run(code, &mut command);
        assert!(err.contains(cause) && out.is_empty(), "{out}{err}");
    }
}
