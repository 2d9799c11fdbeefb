"""Real servers for the client's tests. MOED_SERVER names the program; by default build/moed."""

import json
import os
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import torch

import moed

PROGRAM = os.environ.get("MOED_SERVER", Path(__file__).parents[2] / "build/moed")
ROUTER = moed.Router(2, score="sigmoid", renormalize=True, scale=2.5)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.01)


def assert_same(got, wanted):
    """Bit for bit. A server leaves out the rows from num_rows on."""
    got, wanted = got.as_dict(), wanted.as_dict()
    assert got.keys() == wanted.keys(), ([*got], [*wanted])
    for name, tensor in wanted.items():
        if "num_rows" in wanted and name.startswith(("y", "row_")):
            tensor = tensor[: int(wanted["num_rows"][0])]
        assert_same_bits(got[name], tensor)


def assert_same_bits(got, wanted):
    assert (got.dtype, got.shape, got.device) == (wanted.dtype, wanted.shape, wanted.device), got
    assert torch.equal(got.flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


class Server:
    """Listens at `unix` and on a loopback port, `tcp`."""

    def __init__(self, *flags, device="cpu"):
        self._folder = tempfile.TemporaryDirectory()  # tmp_path can be too long for a socket
        self._log = Path(self._folder.name, "log")
        self._fixed_flags = [f"--device={device}", "--threads=1", "--log-format=json"]
        self.flags = flags
        self.unix = f"unix:{self._folder.name}/socket"
        self.tcp = "127.0.0.1:0"
        self.start()

    def start(self):
        with self._log.open("w") as log:
            command = [PROGRAM, f"--listen={self.unix},{self.tcp}", *self._fixed_flags, *self.flags]
            self.process = subprocess.Popen(command, stderr=log)
        eventually(lambda: self._addresses()[1:] or self.process.poll() is not None)
        assert self.process.poll() is None, self._log.read_text()
        self.tcp = self._addresses()[1]

    def await_model(self):
        with moed.Client(self.unix) as client:
            eventually(lambda: client.get_info()["model"]["loaded"])

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        self.process.send_signal(signal.SIGCONT)
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def close(self):
        self.stop()
        self._folder.cleanup()

    def log(self):
        return [json.loads(line) for line in self._log.read_text().split("\n")[:-1]]

    def _addresses(self):
        messages = (line["message"] for line in self.log())
        return [each.split()[-1] for each in messages if each.startswith("listening on ")]
