"""Runs a page of the manual from top to bottom, as a reader would.

A shell block whose lines end in `&` starts servers. In any other shell or Python block, the lines
that start with `# ` are what the block must print.
"""

import contextlib
import io
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

from served import PROGRAM, eventually

REPOSITORY = Path(__file__).parents[2]
# These install or download software, package it, or need Docker or a cluster.
NOT_RUN = ("scripts/", "sudo ", "pip ", "hf ", "docker ", "helm ", "cpack ")


def blocks_of(text, language):
    return re.findall(rf"^```({language})\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def examples_of(text):
    return [each for each in blocks_of(text, "sh|python") if not each[1].startswith(NOT_RUN)]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [str(each.getsockname()[1]) for each in sockets]


class Reader:
    """Works in `folder`, which stands for the repository's root, on addresses of its own."""

    def __init__(self, folder):
        self.names = {}
        self._folder = folder
        self._servers = []
        self._addresses = dict(zip(("50051", "50052", "50053", "9464"), free_ports(4), strict=True))
        self._addresses |= {"0.0.0.0": "127.0.0.1", "/tmp/moed.sock": str(folder / "moed.sock")}
        (folder / "build").symlink_to(Path(PROGRAM).resolve().parent)
        for name in ("tests", "examples"):
            (folder / name).symlink_to(REPOSITORY / name)

    def read(self, text):
        for language, block in examples_of(text):
            printed = self.python(block) if language == "python" else self.shell(block)
            if shown := re.findall(r"^# (.*)", block, re.MULTILINE):
                assert printed.splitlines() == shown, (block, printed)
        return self.names

    def python(self, block):
        with contextlib.chdir(self._folder), contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(self._readdress(block), self.names)
        return printed.getvalue()

    def shell(self, block):
        block = block.replace("\\\n", "")
        block = re.sub(r"build/moed (?!.*--listen)", r"\g<0>--listen=127.0.0.1:50051 ", block)
        block = re.sub(
            r"build/moectl \S+(?=\s)(?!.*--server)", r"\g<0> --server=127.0.0.1:50051", block
        )
        block = self._readdress(block)
        if block.endswith(" &\n"):
            for line in block.splitlines():
                self._start(line.removesuffix(" &"))
            return ""
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        return subprocess.check_output(
            ["bash", "-eo", "pipefail", "-c", block],
            cwd=self._folder,
            env=os.environ | {"PATH": path},
            text=True,
        )

    def close(self):
        for server in self._servers:
            server.terminate()
            server.wait()

    def _readdress(self, block):
        pattern = "|".join(map(re.escape, self._addresses))
        return re.sub(pattern, lambda found: self._addresses[found[0]], block)

    def _start(self, command):
        log = self._folder / f"server-{len(self._servers)}.log"
        with log.open("w") as file:
            arguments = [*command.split(), "--drain-seconds=0"]
            server = subprocess.Popen(arguments, cwd=self._folder, stderr=file)
        self._servers.append(server)
        signs = ["listening on", "loaded "] if "--model" in command else ["listening on"]
        eventually(
            lambda: server.poll() is not None or all(sign in log.read_text() for sign in signs)
        )
        assert server.poll() is None, log.read_text()
