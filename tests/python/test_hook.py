"""Installing the wheel: the import hook, stock beside it, handing engines over, and the `weir` command."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import LIMIT_SECONDS, python

WHOSE = "import mooncake.engine as module; print('weir' if module.__file__.endswith('.py') else 'stock')"
SITE = Path(sysconfig.get_path("purelib"))


def run(*command, status=0, **variables):
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=LIMIT_SECONDS)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout


def about_python(*options, status=0, **variables):
    report = json.loads(
        run(Path(sys.executable).with_name("weir"), "doctor", "--json", *options, status=status, **variables)
    )
    (finding,) = [finding for finding in report["findings"] if finding["subject"] == "python"]
    return finding["level"], f"{finding['found']}; {finding['fix']}"


def test_the_command_starts_its_own_processes_for_a_selftest():
    weir = Path(sys.executable).with_name("weir")
    report = json.loads(run(weir, "selftest", "--json", "--seconds", "1", "--link", "tcp", CUDA_VISIBLE_DEVICES=""))
    assert [check["result"] for check in report["rows"][-1]["checks"].values()] == ["pass"] * 7


def test_installs_without_stock_and_beside_it_and_leaves_it_whole(pytestconfig, tmp_path):
    venv.create(tmp_path, symlinks=True)
    there, (site,) = tmp_path / "bin/python", tmp_path.glob("lib/*/site-packages")
    pip = pytestconfig.getoption("--pip"), "--python", there, "--disable-pip-version-check"
    assert about_python("--python", there, status=1)[0] == "fail"
    run(*pip, "install", "--no-index", pytestconfig.getoption("--wheel"))
    alone = """
        import importlib.util
        assert importlib.util.find_spec("mooncake.engine") and not importlib.util.find_spec("mooncake.store")
        import mooncake.engine as module
        assert not module.SUPPORT_EFA and not hasattr(module, "SharedSegment")
        engine = module.TransferEngine()
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "efa", "") == -1
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "nvlink_intra", "") == 0
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == 0
    """
    assert "pip install mooncake-transfer-engine" in python(alone, interpreter=there)
    assert "No module named 'mooncake'" in python(WHOSE, interpreter=there, status=1, WEIR_PYTHON="off")

    for entry in Path(pytestconfig.getoption("--stock")).glob("mooncake*"):
        # Not links alone, or pip would take the whole folder for Weir's.
        (shutil.copytree if entry.suffix == ".dist-info" else os.symlink)(entry, site / entry.name)
    stocks = sorted(site.glob("mooncake*")), sorted(site.glob("mooncake/*"))
    assert python(WHOSE, interpreter=there).split() == ["weir"]
    run(*pip, "uninstall", "--yes", "weir-transfer-engine")
    assert python(WHOSE, interpreter=there).split() == ["stock"]
    assert (sorted(site.glob("[!_]*")), sorted(site.glob("mooncake/*"))) == stocks
    level, sentence = about_python("--python", there)
    assert level == "warn" and "stock" in sentence and "weir-transfer-engine" in sentence


@pytest.mark.parametrize(("value", "whose"), [("", "weir"), ("ON", "weir"), ("0", "stock"), ('\ufeff"Off"\r', "stock")])
def test_the_variable_chooses(value, whose):
    assert python(WHOSE, WEIR_PYTHON=value).split() == [whose]


def test_a_bad_value_of_the_variable_stops_only_those_who_import_mooncake():
    assert "WEIR_PYTHON is 'of'; set it to on or off" in python(WHOSE, status=1, WEIR_PYTHON="of")
    assert python("print(1)", WEIR_PYTHON="of") == "1\n"


def test_starting_python_loads_only_the_hook_and_importing_loads_no_stock():
    code = """
        import sys
        assert [name for name in sys.modules if "weir" in name or name == "typing"] == ["weir_hook"], sys.modules
        import os, mooncake.engine
        assert len(os.listdir("/proc/self/task")) == 1 and "libcuda" not in open("/proc/self/maps").read()
    """
    python(code)


def test_an_explicit_import_serves_where_python_reads_no_pth_file(pytestconfig):
    path = f"{SITE}:{pytestconfig.getoption('--stock')}"
    assert run(sys.executable, "-S", "-c", WHOSE, PYTHONPATH=path) == "stock\n"
    assert run(sys.executable, "-S", "-c", f"import weir_hook; {WHOSE}", PYTHONPATH=path) == "weir\n"


@pytest.mark.parametrize(("protocol", "variables"), [("cxl", {}), ("rdma", {"MC_USE_TEV1": "1"})])
def test_stock_gets_the_engines_that_weir_has_no_link_for(stock_peer, protocol, variables):
    code = """
        import sys
        from mooncake.engine import *
        class Mine(TransferEngine):
            def get_rpc_port(self):
                return -super().get_rpc_port()
        engine, name, there = Mine(), sys.argv[1], int(sys.argv[2])
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", sys.argv[3], "") == 0
        assert isinstance(engine, Mine) and engine.get_rpc_port() < 0 and engine.get_engine_ptr() > 0
        assert not hasattr(engine, "no_such_method")
        if sys.argv[3] == "rdma":
            here = engine.allocate_managed_buffer(8)
            engine.write_bytes_to_buffer(here, b"by stock", 8)
            assert engine.transfer_sync(name, here, there, 8, Write, notify=TransferNotify("a", "b")) == 0
            ticket = engine.submit_scatter_write(name, [here], [8], [there], [16], [[0]], [[8]], [[8]])
            assert ticket.drain(60000) is ScatterTransferCompletionStatus.COMPLETED
    """
    log = python(code, stock_peer.name, stock_peer.address, protocol, **variables)
    assert "stock Mooncake serves the engine 127.0.0.1, and not Weir, because" in log
    if variables:
        assert bytes(stock_peer.memory[:16]) == b"by stock" * 2 and stock_peer.notices() == [["a", "b"]]


def test_stock_is_found_beside_a_hook_that_asks_the_others():
    code = """
        import importlib, sys, weir_hook
        class Watcher:
            def find_spec(self, name, path, target=None):
                return next(filter(None, (f.find_spec(name, path) for f in sys.meta_path if f is not self)), None)
        importlib.reload(weir_hook)
        sys.meta_path.insert(0, Watcher())
        import mooncake.engine as module
        assert module.__file__.endswith(".py") and module.SharedSegment
    """
    python(code)


def test_pg_gets_the_host_and_the_nics_of_the_engine_that_it_is_offered(pytestconfig):
    binding = Path(pytestconfig.getoption("--stock"), "mooncake/_pg_jit/pg_py.cpp").read_text()
    assert all(f'"{name}"' in binding for name in ("set_host_ip", "set_device_filter", "get_engine_ptr"))
    # The real module needs a GPU.
    code = """
        import sys, types
        from mooncake.engine import TransferEngine
        sys.modules["mooncake.pg"] = types.SimpleNamespace(set_host_ip=print, set_device_filter=print)
        for host, nics in ("127.0.0.2", "absent0, absent1"), ("::1", ""):
            engine = TransferEngine()
            assert engine.initialize(host, "P2PHANDSHAKE", "rdma", nics) == engine.get_engine_ptr() == 0
    """
    assert python(code, WEIR_LOG="off").splitlines() == ["127.0.0.2", "['absent0', 'absent1']", "::1"]


def test_store_works_beside_an_engine_of_weirs(pytestconfig):
    code = """
        import sys, time
        from mooncake.engine import SharedSegment, TransferEngine
        from mooncake.store import MooncakeDistributedStore
        engine, store = TransferEngine(), MooncakeDistributedStore()
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        name, sizes = f"127.0.0.1:{engine.get_rpc_port()}", (16 << 20, 16 << 20)
        while store.setup(name, "P2PHANDSHAKE", *sizes, "tcp", "", "127.0.0.1:50051", engine.get_engine()) != 0:
            time.sleep(0.1)
        assert store.put("key", b"value" * 1000) == 0 and store.get("key") == b"value" * 1000
        store.close()
    """
    master = Path(pytestconfig.getoption("--stock"), "mooncake/mooncake_master")
    with subprocess.Popen([master, "--rpc_address=127.0.0.1"], stderr=subprocess.DEVNULL) as process:
        try:
            assert "reuse_pd_transfer_engine" in python(code)
        finally:
            process.kill()


def test_the_command_checks_its_interpreter_and_starts_its_own_peer(tmp_path, monkeypatch):
    level, sentence = about_python()
    assert level == "ok" and sys.executable in sentence and "0.3.14" in sentence
    for name, value in ("WEIR_PYTHON", "off"), ("MC_FORCE_MNNVL", "1"):
        level, sentence = about_python(**{name: value})
        assert level == "warn" and name in sentence
    (tmp_path / "weir.py").write_text("raise SystemExit('a stranger')")
    monkeypatch.chdir(tmp_path)
    assert "GB/s" in run(
        Path(sys.executable).with_name("weir"), *["bench", "--tokens", "256", "--rounds", "1", "--link", "tcp"]
    )


def test_the_module_exports_none_of_mooncakes_c_names():
    symbols = run("nm", "-D", "--defined-only", SITE / "weir/_native.abi3.so")
    assert [
        line.split()[-1] for line in symbols.splitlines() if "PyInit" not in line and "PyModExport" not in line
    ] == []
