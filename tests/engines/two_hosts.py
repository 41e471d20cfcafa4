"""Runs a command on two hosts at once, which share only the file system.

    two_hosts.py COMMAND... --port PORT

Each host has its own network namespace, name, shared memory, HOME and GPU, and a virtual cable joins the two.
An argument `a|b` is `a` on the first host and `b` on the second, and an empty one is left out. `{first}`
stands for the first host's address, which differs from start to start. PORT on this machine's loopback leads
to the first host's.
"""

import contextlib
import json
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

import conftest

_RAY = Path(sys.prefix, "overlays/ray")  # `medusa_setup_ray` in scripts/lib installs it
RAY = {
    "PYTHONPATH": os.pathsep.join(filter(None, [str(_RAY), os.environ.get("PYTHONPATH")])),
    "PATH": f"{_RAY}/bin:{os.environ['PATH']}",
    "RAY_TMPDIR": "/dev/shm",  # each host has its own
    "RAY_AUTH_TOKEN": secrets.token_hex(),
    "RAY_USAGE_STATS_ENABLED": 0,
    "RAY_DEDUP_LOGS": 0,
}
_SET_UP = """
set -e
read -r _  # until its end of the cable is there
mount -t tmpfs tmpfs /dev/shm
hostname "host$1"
ip link set lo up
ip address add "$2/24" dev "cable$1"
ip link set "cable$1" up
ip route add default dev "cable$1"
shift 2
exec "$@" </dev/null
"""


class Server(conftest.Server):
    """Its archive is a folder, which both hosts fill."""

    def __init__(self, *arguments, **variables):
        super().__init__(*arguments, **variables)
        self.archive = self.folder / "archives"
        self.archive.mkdir(exist_ok=True)

    def _process(self, kind, prefix, arguments, variables):
        return super()._process(kind, [sys.executable, __file__, *prefix], arguments, variables)

    def inspect(self):
        """Gives the counts of both hosts' evidence as one archive's."""
        hosts = [archive["evidence"] for archive in json.loads(super().inspect())]
        assert len(hosts) == 2
        counts = ("graphs", "graphs_reached_by_answers")
        return json.dumps({"evidence": {name: sum(host[name] for host in hosts) for name in counts}})


def _copy(source, target):
    with contextlib.suppress(OSError), source.makefile("rb", 0) as reader:
        shutil.copyfileobj(reader, target.makefile("wb", 0), 4096)
    with contextlib.suppress(OSError):
        target.shutdown(socket.SHUT_WR)


def _forward(listener, host):
    """Only this thread enters the host's network namespace."""
    with open(f"/proc/{host.pid}/ns/net") as namespace:
        os.setns(namespace, os.CLONE_NEWNET)
    while True:
        outer, _ = listener.accept()
        try:
            inner = socket.create_connection(listener.getsockname())
        except OSError:
            outer.close()
            continue
        for ends in ((outer, inner), (inner, outer)):
            threading.Thread(target=_copy, args=ends, daemon=True).start()


def _start(number, network, command):
    own = [part.split("|")[number] if "|" in part else part for part in command]
    address, home = f"{network}.{number + 1}", Path(os.environ["HOME"], f"host{number}")
    home.mkdir(parents=True, exist_ok=True)
    variables = {
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), f"cable{number}"),
        **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), address),
        "HOME": str(home),
        "TORCHINDUCTOR_CACHE_DIR": str(home / "inductor"),
        "CUDA_VISIBLE_DEVICES": str(number),
    }
    own = [part.replace("{first}", f"{network}.1") for part in own if part]
    return subprocess.Popen(
        ["sh", "-c", _SET_UP, "sh", str(number), address, *own],
        env=os.environ | variables,
        stdin=subprocess.PIPE,
        preexec_fn=lambda: os.unshare(os.CLONE_NEWNET | os.CLONE_NEWNS | os.CLONE_NEWUTS),
    )


def main(command):
    listener = socket.create_server(("127.0.0.1", int(command[-1])))
    user, group = os.getuid(), os.getgid()
    os.unshare(os.CLONE_NEWUSER | os.CLONE_NEWNET)
    for name, text in {"uid_map": f"0 {user} 1", "setgroups": "deny", "gid_map": f"0 {group} 1"}.items():
        Path("/proc/self", name).write_text(text)
    hosts = [_start(number, f"10.0.{os.getpid() % 256}", command) for number in range(2)]
    ends = [f"name cable{number} netns {host.pid}" for number, host in enumerate(hosts)]
    subprocess.check_call(f"ip link add {ends[0]} type veth peer {ends[1]}".split())
    for host in hosts:
        host.stdin.write(b"\n")
        host.stdin.close()
    signal.signal(signal.SIGTERM, lambda *_: [host.terminate() for host in hosts])
    threading.Thread(target=_forward, args=(listener, hosts[0]), daemon=True).start()
    if os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT).si_status != 0:  # the other may wait for it forever
        signal.raise_signal(signal.SIGTERM)
    return max(abs(host.wait()) for host in hosts)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
