"""Transfers that are ordered on a CUDA stream, on the double of the driver."""

import pytest

from support import python

START = """
        import ctypes, sys, time, types
        import numpy as np
        cuda, context = ctypes.CDLL(sys.argv[1]), ctypes.c_void_p()
        assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert cuda.cuCtxPushCurrent_v2(context) == 0
        memory = np.zeros(16, np.uint8)
        def synchronise():
            for _ in range(10_000):
                if cuda.cuStreamQuery(None) == 0:
                    return
                time.sleep(0.001)
            raise AssertionError("the stream still waits")
        def raises(kind, words, call):
            try:
                call()
            except kind as why:
                assert words in str(why), why
            else:
                raise AssertionError(f"no {kind}")
"""
MOONCAKE = """
        from mooncake.engine import TransferEngine
        engine, here = TransferEngine(), memory.ctypes.data
        assert engine.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
        peer, there = sys.argv[2], int(sys.argv[3])
"""


@pytest.fixture
def double(pytestconfig):
    return pytestconfig.getoption("--cuda-double")


def test_mooncakes_calls_return_at_once_and_the_stream_waits(double, weir_peer):
    code = """
        cuda.cudaDoubleSetBusy(1)
        assert engine.transfer_write_on_cuda(peer, here, there, 8) is None
        assert engine.batch_transfer_read_on_cuda(peer, [here + 8], [there], [8], stream_ptr=0) is None
        raises(RuntimeError, "cuStreamGetCtx", lambda: engine.transfer_read_on_cuda(peer, here, there, 8, 12345))
        raises(RuntimeError, "cannot open", lambda: engine.transfer_read_on_cuda("127.0.0.1:1", here, there, 8))
        time.sleep(0.02)
        memory[:8] = 42
        cuda.cudaDoubleSetBusy(0)
        synchronise()
        assert list(memory) == [42] * 16
        # One that is still queued does not spoil the exit.
        cuda.cudaDoubleSetBusy(1)
        engine.transfer_write_on_cuda(peer, here, there, 8)
    """
    python(START + MOONCAKE + code, double, weir_peer.name, weir_peer.address)


def test_mooncakes_calls_survive_a_kernel_that_loads_after_a_staged_transfer(double, weir_peer):
    code = """
        import threading
        gpu, size = ctypes.c_uint64(), ctypes.c_size_t(8)
        assert cuda.cuMemAlloc_v2(ctypes.byref(gpu), size) == cuda.cuMemcpy(gpu, b"computed", size) == 0
        cuda.cudaDoubleSetBusy(1)
        threading.Timer(0.03, cuda.cudaDoubleSetBusy, [0]).start()
        engine.transfer_write_on_cuda(peer, gpu.value, there, 8)
        cuda.cudaDoubleLoadKernel()
        raises(RuntimeError, "peer has registered", lambda: engine.transfer_read_on_cuda(peer, gpu.value, 4096, 8))
    """
    python(START + MOONCAKE + code, double, weir_peer.name, weir_peer.address)
    assert bytes(weir_peer.memory[:8]) == b"computed"


def test_a_failure_of_mooncakes_calls_ends_the_process_before_the_stream_goes_on(double, weir_peer):
    code = """
        engine.transfer_read_on_cuda(peer, here, 4096, 8)
        synchronise()
        print("went on", flush=True)
    """
    log = python(START + MOONCAKE + code, double, weir_peer.name, weir_peer.address, status=1)
    assert "the process ends" in log and "peer has registered" in log and "went on" not in log


def test_a_stock_peers_request_waits_for_the_default_stream(double):
    code = """
        import json, select, socket, struct
        gpu, size = (ctypes.c_uint64 * 1)(), ctypes.c_size_t(8)
        assert cuda.cuMemAlloc_v2(gpu, ctypes.c_size_t(16)) == 0
        cache, fresh = ctypes.c_uint64(gpu[0]), ctypes.c_uint64(gpu[0] + 8)
        assert cuda.cuMemcpy(fresh, b"computed", size) == engine.register_memory(gpu[0], 8) == 0
        with socket.create_connection(("127.0.0.1", engine.get_rpc_port()), 10) as rpc:
            rpc.sendall(struct.pack("<QB", 3, 1) + b"{}")
            (length,) = struct.unpack("<Q", rpc.recv(8, socket.MSG_WAITALL))
            port = json.loads(rpc.makefile("rb").read(length)[1:])["tcp_data_port"]
        cuda.cudaDoubleSetBusy(1)
        assert cuda.cuMemcpyDtoDAsync_v2(cache, fresh, size, None) == 0
        with socket.create_connection(("127.0.0.1", port), 10) as data:
            data.sendall(struct.pack("<QQQ", 8, gpu[0], 0))
            assert not select.select([data], [], [], 0.03)[0]
            cuda.cudaDoubleSetBusy(0)
            assert data.recv(8) == b"computed"
    """
    python(START + MOONCAKE + code, double, "", 0)


def test_weirs_calls_take_a_torch_stream_or_a_handle(double):
    code = """
        import weir
        here, there, landed = weir.Engine("127.0.0.1"), weir.Engine("127.0.0.1"), np.zeros(16, np.uint8)
        local, remote = here.register(memory), there.register(landed)
        layout = here.layout([weir.Layer(weir.Pool(local, 2, 8), weir.Pool(remote.remote, 2, 8), 8)])
        first_gpu, second_gpu = (types.SimpleNamespace(cuda_stream=0, device_index=gpu) for gpu in (0, 1))
        cuda.cudaDoubleSetBusy(1)
        transfers = [
            here.start_write(local, remote.remote, ([0], [0], 8), stream=0),
            layout.start_write([1], [1], stream=first_gpu, notice=b"done"),
        ]
        late = here.start_read(local, remote.remote, stream=first_gpu, timeout=0.02)
        for transfer in *transfers, late:
            transfer.stream_wait(first_gpu)
        assert here.start_write(local, remote.remote, stream=second_gpu).wait(10)
        raises(weir.Timeout, "CUDA stream", late.wait)
        memory[:] = 42
        cuda.cudaDoubleSetBusy(0)
        synchronise()
        assert all(transfer.wait(0) for transfer in transfers)
        assert list(landed) == [42] * 16 and there.take_notices()[0].message == b"done"
        raises(TypeError, "stream must be", lambda: layout.start_read([0], [0], stream="0"))
        raises(weir.InvalidArgument, "pass a stream", lambda: here.start_read(local, remote.remote, timeout=1))
        raises(weir.InvalidArgument, "on a stream", lambda: layout.start_read([0], [0]).stream_wait(0))
    """
    python(START + code, double)
