"""The processes of one case, and their logs."""

import ctypes as C
import fcntl
import json
import os
import signal
import socket
import struct
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from common import HOST, Failed, need

CLONE_NEWNET, CLONE_NEWUSER = 0x40000000, 0x10000000
PR_SET_PDEATHSIG = 1
SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def enter_private_network():
    """Stock Mooncake listens on every address, and cases that run side by side would pick the same ports."""
    uid, gid, unshare = os.getuid(), os.getgid(), C.CDLL(None).unshare
    if unshare(CLONE_NEWNET) != 0:
        if unshare(CLONE_NEWUSER | CLONE_NEWNET) != 0:
            return False
        for name, text in (("setgroups", "deny"), ("uid_map", f"{uid} {uid} 1"), ("gid_map", f"{gid} {gid} 1")):
            Path("/proc/self", name).write_text(text)
    with socket.socket() as s:
        fcntl.ioctl(s, SIOCSIFFLAGS, struct.pack("16sh22x", b"lo", IFF_UP))
    return True


def free_port():
    with socket.socket() as s:
        s.bind((HOST, 0))
        return s.getsockname()[1]


class Run:
    """`lib` holds the libllm_datadist.so under test, and `doubles` the Ascend runtime's stand-ins."""

    def __init__(self, wheel, lib, doubles, folder):
        self.wheel, self.lib, self.doubles, self.folder = wheel, lib, doubles, folder
        self.processes, self.killed, self.step, self.verified, self.notes = {}, set(), "start", 0, []
        ours = ("MC_", "WEIR_", "ASCEND_", "HCCL_", "ACL_DOUBLE_", "MOONCAKE_", "LD_LIBRARY_PATH")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
        # The timeout is what vllm-ascend sets. At this level Weir logs which link carried the bytes.
        self.env.update(MC_TCP_BIND_ADDRESS=HOST, ASCEND_TRANSFER_TIMEOUT="33064", WEIR_LOG="info")

    def spawn(self, name, command, stdin=subprocess.DEVNULL, **options):
        def end_with_driver():
            C.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)

        env = dict(self.env, LD_LIBRARY_PATH=f"{self.doubles}:{self.lib}")
        with open(self.folder / f"{name}.log", "w") as log:
            self.processes[name] = subprocess.Popen(
                command, env=env, cwd=self.folder, stdin=stdin, stdout=log, stderr=log,
                preexec_fn=end_with_driver, **options)
        return self.processes[name]

    def service(self, program, port_flag, *flags):
        self.step, port = f"starting {program}", free_port()
        process = self.spawn(program, [f"{self.wheel}/mooncake/{program}", f"--{port_flag}={port}", *flags])
        while True:
            need(process.poll() is None, f"{program} ended with status {process.returncode}")
            with socket.socket() as probe:
                if probe.connect_ex((HOST, port)) == 0:
                    return f"{HOST}:{port}"
            time.sleep(0.02)

    def master(self, *flags):
        return self.service("mooncake_master", "rpc_port", f"--rpc_address={HOST}", "--rpc_thread_num=2",
                            f"--metrics_host={HOST}", f"--metrics_port={free_port()}", *flags)

    def log(self, name):
        return (self.folder / f"{name}.log").read_text(errors="replace").splitlines()

    def lines_with(self, text):
        return [line for name in self.processes for line in self.log(name) if text in line]

    def end(self):
        """Stops what still runs, and says what went wrong unnoticed."""
        problems = [f"{name} died of signal {-process.returncode}" for name, process in self.processes.items()
                    if (process.poll() or 0) < 0 and name not in self.killed]
        for process in self.processes.values():
            process.kill()
            process.wait()
        refusals = [line for line in self.lines_with("acl_double: refused aclrtMemcpy") if "injected" not in line]
        return problems + refusals[:1]


class Peer:
    """The driver's end of a Worker."""

    def __init__(self, run, name, device):
        read_fd, write_fd = os.pipe()
        command = [sys.executable, "-E", "-S", "-B", Path(__file__).resolve().with_name("worker.py")]
        command += [str(write_fd), run.wheel, run.lib, str(device)]
        self.run, self.name, self.replies = run, name, os.fdopen(read_fd)
        self.process = run.spawn(name, command, stdin=subprocess.PIPE, pass_fds=[write_fd])
        os.close(write_fd)

    def __call__(self, method, *arguments):
        self.run.step = f"{self.name}.{method}"
        self.process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
        self.process.stdin.flush()
        line = self.replies.readline()
        if not line:
            raise Failed(f"{self.run.step}: the process ended with status {self.process.wait()}")
        reply = json.loads(line)
        need("error" not in reply, f"{self.run.step}: {reply.get('error')}")
        return reply["value"]

    @contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WNOWAIT)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.run.killed.add(self.name)
        self.process.kill()
        self.process.wait()

    def finish(self):
        self("stop")
        self.process.stdin.close()
        need(self.process.wait() == 0, f"{self.name} exited with status {self.process.returncode}")
