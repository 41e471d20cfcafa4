"""Builds a Containerfile's image and runs a pod's containers, with bubblewrap in place of a container engine.

It needs root, in order to become the pod's user. A container has its own network, with only loopback.
"""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from installs import SCRATCH, attempt, run

Spec = dict[str, Any]  # a part of a manifest
PATIENCE = 1800
SANDBOX = [
    "bwrap",
    "--unshare-net",
    "--unshare-pid",
    "--unshare-ipc",
    "--die-with-parent",
    "--proc",
    "/proc",
    "--dev",
    "/dev",
]


def bind(source: Path | str, target: Path | str, option: str = "--ro-bind") -> list[str]:
    """bubblewrap's options for one mount. Any user may pass through the folders above it."""
    above = [word for folder in reversed(Path(target).parents) for word in ("--dir", str(folder))]
    return [*above, option, str(source), str(target)]


def new_folder(mode: int) -> Path:
    folder = Path(tempfile.mkdtemp(dir=SCRATCH))
    folder.chmod(mode)
    return folder


@dataclass
class Engine:
    """What stands for the engine's image and for the node's GPU: this machine's /usr and /etc, and these."""

    prefix: Path  # a Python environment with bin/vllm
    folders: list[Path]  # what else it needs, the driver included
    variables: dict[str, str]
    model: Path
    options: list[str] = field(default_factory=list)  # added to `vllm serve`, to keep it small


def last_stage(containerfile: Path) -> list[tuple[str, str]]:
    """The instructions after the last FROM, each with its text."""
    lines = [line for line in containerfile.read_text().splitlines() if line and not line.startswith("#")]
    start = max(number for number, line in enumerate(lines) if line.startswith("FROM "))
    return [(name, text) for name, _, text in (line.partition(" ") for line in lines[start + 1 :])]


class Image:
    """An overlay takes what the Containerfile installs, so the engine's own environment stays as it is."""

    def __init__(self, containerfile: Path, context: Path, engine: Engine) -> None:
        self.engine = engine
        self.user = "root"
        self.variables = engine.variables | {"PATH": f"{engine.prefix}/bin:/usr/bin:/bin"}
        self._layer, work = new_folder(0o755), new_folder(0o755)
        folders = {"/tmp": new_folder(0o1777), "/home": new_folder(0o755)}
        for name, text in last_stage(containerfile):
            if name == "USER":
                self.user = text
            elif name == "ENV":
                self.variables |= dict(word.split("=", 1) for word in shlex.split(text))
            elif name == "COPY":
                pattern, target = text.split()
                folder = folders["/tmp"] / Path(target).relative_to("/tmp")
                folder.mkdir()
                for file in context.glob(pattern):
                    shutil.copy(file, folder)
            elif name == "RUN":
                layers = f"lowerdir={engine.prefix},upperdir={self._layer},workdir={work}"
                mounts = [word for path, folder in folders.items() for word in bind(folder, path, "--bind")]
                run(*self._sandbox(layers, mounts), *self._start(self.user, ["sh", "-c", text], {}))
            elif (name, text) != ("ENTRYPOINT", "[]"):
                raise NotImplementedError(f"{containerfile}: {name} {text}")

    def _sandbox(self, layers: str, mounts: list[str]) -> list[str]:
        prefix = str(self.engine.prefix)
        overlay = shlex.join(["mount", "-t", "overlay", "overlay", "-o", layers, prefix]) + ' && exec "$@"'
        command = ["unshare", "--mount", "sh", "-c", overlay, "sh", *SANDBOX, *mounts]
        for folder in ("/usr", "/etc", "/bin", "/sbin", "/lib", "/lib64", "/sys", *self.engine.folders):
            command += bind(folder, folder)
        return [*command, *bind(prefix, prefix, "--bind"), "--chdir", "/"]

    def _start(self, user: str, command: list[str], variables: dict[str, str], group: str = "") -> list[str]:
        name, _, own_group = user.partition(":")
        identity = [
            f"--reuid={name}",
            f"--regid={own_group or name}",
            f"--groups={group or own_group or name}",
        ]
        powers = [] if name == "root" else ["--no-new-privs", "--inh-caps=-all", "--bounding-set=-all"]
        assignments = [f"{key}={value}" for key, value in (self.variables | variables).items()]
        return ["setpriv", *identity, *powers, "env", "-i", *assignments, *command]

    def command(
        self, pod: Spec, container: Spec, volumes: dict[str, Path], variables: dict[str, str]
    ) -> list[str]:
        """Runs the container as process 1, with the user and the mounts that it asks for."""
        mounts: list[str] = []
        for mount in container["volumeMounts"]:
            option = "--ro-bind" if mount.get("readOnly") else "--bind"
            mounts += bind(volumes[mount["name"]], mount["mountPath"], option)
        sandbox = self._sandbox(f"lowerdir={self._layer}:{self.engine.prefix}", mounts)
        if container["securityContext"]["readOnlyRootFilesystem"]:
            sandbox += ["--remount-ro", "/"]
        security = pod["securityContext"]
        user = f"{security['runAsUser']}:{security['runAsGroup']}"
        own = {one["name"]: one["value"] for one in container.get("env", [])}
        words = container["command"] + container["args"]
        return [*sandbox, "--as-pid-1", *self._start(user, words, own | variables, str(security["fsGroup"]))]


class Pod:
    """`claims` gives the folder of each PersistentVolumeClaim. `variables` describe the node's GPU."""

    def __init__(self, image: Image, manifest: Spec, claims: dict[str, Path], **variables: str) -> None:
        self.spec = manifest["spec"]["template"]["spec"]
        self._image, self._variables = image, variables
        self.volumes: dict[str, Path] = {}
        for volume in self.spec["volumes"]:
            claim = volume.get("persistentVolumeClaim")
            folder = self.volumes[volume["name"]] = claims[claim["claimName"]] if claim else new_folder(0o777)
            if not (claim and claim.get("readOnly")):
                os.chown(folder, 0, self.spec["securityContext"]["fsGroup"])
                folder.chmod(folder.stat().st_mode | 0o2070)

    def _command(self, container: Spec) -> list[str]:
        small = container | {"args": container["args"] + self._image.engine.options}
        return self._image.command(self.spec, small, self.volumes, self._variables)

    def run(self, container: Spec) -> subprocess.CompletedProcess[str]:
        return attempt(*self._command(container))

    def run_script(self, container: Spec, script: str) -> subprocess.CompletedProcess[str]:
        """Runs a shell script in place of the container's command."""
        return self.run(container | {"command": ["sh", "-c", script], "args": []})

    @contextlib.contextmanager
    def serving(self, container: Spec) -> Iterator["Server"]:
        """Starts the container, and waits until its probes pass."""
        folder = new_folder(0o700)
        with (folder / "log").open("w") as log, (folder / "info").open("w") as info:
            command = self._command(container)
            after = command.index("bwrap") + 1
            command[after:after] = ["--info-fd", str(info.fileno())]
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, pass_fds=[info.fileno()]
            )
        server = Server(container, process, folder)
        try:
            for probe in ("startupProbe", "readinessProbe"):
                server.wait_for(container[probe]["httpGet"])
            yield server
        finally:
            server.stop()


@dataclass
class Server:
    container: Spec
    process: subprocess.Popen[bytes]
    folder: Path

    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def _first_process(self) -> int:
        return int(json.loads((self.folder / "info").read_text())["child-pid"])

    def request(
        self, port: int | str, path: str, body: Spec | None = None
    ) -> subprocess.CompletedProcess[str]:
        """`port` is a number, or the name that the container gives to one."""
        number = {one["name"]: one["containerPort"] for one in self.container["ports"]}.get(port, port)
        data = ["--json", json.dumps(body)] if body else []
        enter = ["nsenter", f"--net=/proc/{self._first_process()}/ns/net"]
        return attempt(*enter, "curl", "-fsS", "--noproxy", "*", *data, f"http://127.0.0.1:{number}{path}")

    def wait_for(self, probe: Spec) -> None:
        deadline = time.monotonic() + PATIENCE
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(json.JSONDecodeError):  # bubblewrap has not named the process yet
                if self.request(probe["port"], probe["path"]).returncode == 0:
                    return
            time.sleep(0.25)
        raise AssertionError(f"the container did not become ready:\n{self.log()[-8000:]}")

    def stop(self) -> None:
        # A change of user cancels --die-with-parent. The end of process 1 ends the whole container.
        if self.process.poll() is None:
            os.kill(self._first_process(), signal.SIGKILL)
        self.process.wait()
