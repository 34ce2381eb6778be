"""What Weir's `mooncake.engine` does beyond stock: the GIL, Ctrl-C, exit, fork, the log and time limits."""

import gc
import os
import signal
import socket
import sys
import threading
import time

import pytest
from mooncake.engine import TransferEngine

from support import NOBODY, P2P, SIZE, noise, python, until, words

START = """
        import os, sys, threading, time
        import numpy as np
        from mooncake.engine import TransferEngine
        engine, memory = TransferEngine(), np.ones(64 << 20, np.uint8)
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        assert engine.register_memory(memory.ctypes.data, memory.nbytes) == 0
        here = memory.ctypes.data
"""


def seconds_to_interrupt(call):
    """The signal comes from another thread, which can send it only if the call has released the GIL."""
    sent = []

    def interrupt():
        sent.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    timer = threading.Timer(0.045, interrupt)
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        call()
    timer.join()
    return time.monotonic() - sent[0]


def assert_interrupted_promptly(call):
    # A busy machine can delay any one try.
    assert any(seconds_to_interrupt(call) < 0.1 for _ in range(10))


def test_ctrl_c_cancels_each_call_that_waits_for_a_peer(engine, local, still_peer):
    name, here, there = still_peer.name, local.ctypes.data, still_peer.address
    many, scatter = ([here], [there], [SIZE]), ([here], [SIZE], [there], [SIZE], [[0]], [[0]], [[SIZE]])
    assert engine.transfer_sync_read(name, here, there, 8) == 0
    local[:], still_peer.memory[:] = 0, noise()
    with still_peer.frozen():
        for call in [
            lambda: engine.transfer_sync_read(name, here, there, SIZE),
            lambda: engine.batch_transfer_sync_read(name, *many),
            lambda: engine.batch_transfer_sync_read_pages(name, words(0), words(0), words([here, 0, there, 0, SIZE])),
            lambda: engine.get_batch_transfer_status([engine.batch_transfer_async_read(name, *many) for _ in "ab"]),
            lambda: engine.submit_scatter_read(name, *scatter).drain(60_000),
            lambda: engine.scatter_transfer_sync_read_with_ticket(name, *scatter),
            lambda: engine.send_probe(name),
            lambda: engine.get_first_buffer_address(name),
        ]:
            assert_interrupted_promptly(call)
    # Whatever was still on its way would arrive before this does.
    assert engine.transfer_sync_read(name, here, there, 8) == 0
    assert not local[8:].any()


def test_ctrl_c_ends_a_start_that_waits_for_a_silent_store():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        store = f"http://127.0.0.1:{silent.getsockname()[1]}/metadata"
        assert_interrupted_promptly(lambda: TransferEngine().initialize("127.0.0.1", store, "tcp", ""))


def test_a_handler_that_raises_nothing_leaves_the_call_alone(engine, local, still_peer):
    row = still_peer.name, local.ctypes.data, still_peer.address, 8
    assert engine.transfer_sync_read(*row) == 0
    before = signal.signal(signal.SIGALRM, lambda *_: still_peer.process.send_signal(signal.SIGCONT))
    with still_peer.frozen():
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        assert engine.transfer_sync_read(*row) == 0
    signal.signal(signal.SIGALRM, before)


def test_a_call_ends_at_stocks_limit_and_is_cancelled(still_peer):
    code = """
        import signal
        name, there, pid = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
        assert engine.transfer_sync_read(name, here, there, 8) == 0
        os.kill(pid, signal.SIGSTOP)
        while open(f"/proc/{pid}/stat").read().split()[2] != "T":
            pass
        began = time.monotonic()
        assert engine.transfer_sync_read(name, here + 8, there, 8) == -1
        assert 5 <= time.monotonic() - began < 25
        os.kill(pid, signal.SIGCONT)
        assert engine.transfer_sync_read(name, here, there, 8) == 0
        assert memory[8:16].all()
    """
    log = python(START + code, still_peer.name, still_peer.address, still_peer.process.pid, MC_TRANSFER_TIMEOUT="4")
    assert "not done after 5s" in log


def test_each_failure_is_logged_once_with_its_cause(engine, local, weir_peer, capfd):
    here, name = local.ctypes.data, weir_peer.name

    def polled(*row):
        batch = engine.batch_transfer_async_read(*row)
        until(lambda: engine.transfer_check_status(batch))

    for call, cause in [
        (lambda: engine.batch_transfer_sync_write(name, [here], [4096], [8]), "peer has registered"),
        (lambda: polled(name, [here], [4096], [8]), "peer has registered"),
        (
            lambda: engine.submit_scatter_read(name, [here], [8], [4096], [8], [[0]], [[0]], [[8]]),
            "peer has registered",
        ),
        (lambda: engine.transfer_sync_write(NOBODY, here, 4096, 8), "nothing listens"),
        (lambda: engine.batch_transfer_sync_write(name, [here], [], [8]), "have 1, 0 and 1 items"),
        (lambda: engine.register_memory(here, 8), "overlap"),
        (lambda: engine.unregister_memory(8), "no region starts"),
        (lambda: engine.write_bytes_to_buffer(0, b"a", 1), "the address is 0"),
        (lambda: engine.transfer_check_status(5), "not a batch"),
        (lambda: engine.write_bytes_to_buffer(here, b"a", 2), "has 1 bytes"),
        (lambda: engine.free_managed_buffer(here, 2), "no managed buffer"),
        (lambda: TransferEngine().initialize("no such\nhost", P2P, "tcp", ""), "no valid host"),
    ]:
        capfd.readouterr()
        call()
        lines = [line for line in capfd.readouterr().err.splitlines() if cause in line]
        assert len(lines) == 1, (cause, lines)


@pytest.mark.parametrize("ending", ["pass", "sys.exit(0)"])
def test_exits_cleanly_with_calls_under_way_in_both_directions(still_peer, ending):
    code = f"""
        other, theirs = TransferEngine(), np.ones(64 << 20, np.uint8)
        other.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        other.register_memory(theirs.ctypes.data, theirs.nbytes)
        row = f"127.0.0.1:{{other.get_rpc_port()}}", here, theirs.ctypes.data, theirs.nbytes
        def forever(call, *row):
            while True:
                call(*row)
        for arguments in [(engine.transfer_sync_write, *row), (engine.transfer_sync_read, *row),
                          (engine.transfer_sync_read, sys.argv[1], here, 4096, 8), (engine.send_probe, sys.argv[1])]:
            threading.Thread(target=forever, args=arguments, daemon=True).start()
        batches = [engine.batch_transfer_async_write(row[0], *zip(row[1:])) for _ in range(100)]
        time.sleep(0.1)
        # The arrays are freed as this module goes, and the threads keep the engines.
        sys.modules["holder"] = type(sys)("holder")
        sys.modules["holder"].arrays = memory, theirs
        class Slow:
            def __del__(self, sleep=time.sleep):
                sleep(0.1)
        sys.modules["holder"].last = Slow()
        del memory, theirs
        {ending}
    """
    with still_peer.frozen():
        assert "WARN" not in python(START + code, still_peer.name, WEIR_SAME_HOST="off")


def test_an_engine_that_atexit_drops_closes_before_its_memory_goes(weir_peer):
    code = """
        import atexit, sys, time
        held = []
        atexit.register(lambda: (held.clear(), time.sleep(0.05)))
        from mooncake.engine import TransferEngine
        held.append(TransferEngine())
        held[0].initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        columns = [held[0].allocate_managed_buffer(1 << 20)] * 500, [int(sys.argv[2])] * 500, [1 << 20] * 500
        assert all([held[0].batch_transfer_async_read(sys.argv[1], *columns) for _ in range(100)])
    """
    python(code, weir_peer.name, weir_peer.address)


def test_raising_runs_no_python_code_under_rusts_frames():
    """At exit a daemon thread can be ended in such code, and that aborts the process."""
    from weir import InvalidArgument, _native

    calls = []
    # A collection could run any finalizer.
    gc.collect()
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        _native.Spans.of_sequences([1], [], [])
    except InvalidArgument:
        calls.append("raised")
    finally:
        sys.setprofile(None)
    assert calls == ["raised"]


def test_functions_of_atexit_can_still_transfer(weir_peer):
    first = """
        import atexit
        atexit.register(lambda: print("gave", engine.transfer_sync_read(sys.argv[1], here, int(sys.argv[2]), 8)))
    """
    assert "gave 0" in python(first + START, weir_peer.name, weir_peer.address)


def test_a_forked_child_leaves_its_parents_engine_alone_and_can_start_its_own(weir_peer):
    code = """
        row = sys.argv[1], here, int(sys.argv[2]), 8
        assert engine.transfer_sync_read(*row) == 0
        batch = engine.batch_transfer_async_read(row[0], *zip(row[1:]))
        if os.fork() == 0:
            assert engine.transfer_sync_read(*row) == engine.transfer_check_status(batch) == -1
            assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
            sys.exit(engine.transfer_sync_read(*row))
        assert os.wait()[1] == 0
        assert engine.get_batch_transfer_status([batch]) == engine.transfer_sync_read(*row) == 0
    """
    assert "forked" in python(START + code, weir_peer.name, weir_peer.address)


def test_a_log_that_nobody_reads_holds_up_no_call():
    code = """
        import fcntl
        reader, writer = os.pipe()
        os.write(writer, bytes(fcntl.fcntl(writer, fcntl.F_GETPIPE_SZ)))
        os.dup2(writer, 2)
        assert engine.transfer_check_status(5) == engine.transfer_check_status(6) == -1
        os.read(reader, 1 << 20)
        assert engine.transfer_check_status(7) == -1
        print(os.read(reader, 1 << 20))
    """
    assert "(2 earlier lines were lost" in python(START + code)


def test_dropping_an_engine_frees_its_port():
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", P2P, "tcp", "") == 0
    address = "127.0.0.1", engine.get_rpc_port()
    socket.create_connection(address).close()
    del engine
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
