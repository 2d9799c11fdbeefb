"""Runs tests/client/scenarios.json, the one table of cases for these clients and the C++ one.

tests/client/scenarios_test.cc says how to read it.
"""

import asyncio
import collections
import gc
import json
import os
import signal
from concurrent.futures import Future
from functools import cached_property
from pathlib import Path

import numpy as np
import pytest
import torch
from layer_cases import model_of, tokens_of, tuned_copy
from served import assert_same_bits, eventually

import moed
from moed.client import ServerError
from moed.client._api import new_request

pytest_plugins = ["client_fixtures"]

TABLE = json.loads((Path(__file__).parents[1] / "client/scenarios.json").read_text())
PLACEMENT = Path(__file__).parents[1] / "cases/placements/granite-v1.json"
LOGITS, ROUTER = np.float32([[0, 3, 1, 2]]), moed.Router(2)


class Scenario:
    def __init__(self, case, client_type, start_server, folder):
        flags, self.options = case.get("flags", []), {"insecure": case.get("insecure", False)}
        if case.get("token"):
            self.options["token_file"] = folder / "token"
            self.options["token_file"].write_text("secret")
            flags = [*flags, f"--token-file={folder}/token"]
        if "connect_timeout" in case:
            self.options["connect_timeout"] = case["connect_timeout"]
        self.model, self.folder = case.get("model"), folder
        self.common_flags = ["--drain-seconds=0", "--log-level=debug", *flags]
        each = case.get("each", [[]] * case["servers"])
        self.servers = [start_server(*self.flags_of({"flags": own})) for own in each]
        names = {"nowhere": f"{self.servers[0].unix}-nowhere"}
        for i, server in enumerate(self.servers):
            names |= {f"unix{i}": server.unix, f"path{i}": server.unix.removeprefix("unix:")}
            names |= {f"tcp{i}": server.tcp, f"port{i}": server.tcp.partition(":")[2]}
        self.address, self.client_type = case["address"].format(**names), client_type
        self.names, self.buffers, self.streams, self.first_answers = names, [], {}, {}
        if self.model:
            for server in self.servers:
                server.await_model()

    def flags_of(self, step):
        flags = [*self.common_flags, *(each.format(placement=PLACEMENT) for each in step["flags"])]
        if self.model is None:
            return flags
        model = tuned_copy(self.model, self.folder) if step.get("tuned") else model_of(self.model)
        return [*flags, f"--model={model}"]

    @cached_property
    def client(self):
        return self.client_type(self.address, **self.options)

    def take(self, step):
        failures = collections.Counter()
        for _ in range(step.get("times", 1)):
            try:
                getattr(self, step["do"])(step)
            except (ServerError, ValueError) as error:
                assert step.get("words", "").format(**self.names) in str(error)
                failures[getattr(error, "code", "INVALID_ARGUMENT")] += 1
        gc.collect(1)  # so that another client's connection is closed now
        fails = step.get("fails", {})
        assert failures if fails == "any" else failures == fails, (step, failures)

    def call(self, step, method, *arguments, **named):
        options = {"timeout": step.get("timeout", 30), "load_counter": step.get("counter")}
        caller = (
            self.client_type(self.servers[step["only"]].unix) if "only" in step else self.client
        )
        caller = caller.with_options(**options)
        if step.get("stream"):
            caller = self.streams.setdefault(str(options), caller.stream())
        if self.client_type is moed.Client:
            answer = getattr(caller, method)(*arguments, **named)
            return answer.result() if isinstance(answer, Future) else answer

        async def wait():
            return await getattr(caller, method)(*arguments, **named)

        return asyncio.run(wait())

    def server(self, step):
        if step["server"] == "counting":
            loads = ((each, moed.Client(each.unix).get_load()) for each in self.servers)
            return next(each for each, load in loads if any(map(np.any, load.values())))
        return self.servers[step["server"]]

    def direct(self, step):
        return moed.Client(self.server(step).unix)

    def route(self, step):
        assert self.call(step, "route", LOGITS, ROUTER).ids.tolist() == [[1, 3]]

    def upload(self, step):
        x, pair = np.zeros((2, 16 << 20), np.uint8), np.int32([1, 1])
        self.call(step, "sort_chunks", x, pair, np.int32([1, 0]), want=["slot_rows"])

    def plan(self, step):
        ids = np.array([[2, -1, 1]], f"int{step['bits']}")
        assert self.call(step, "plan", ids, moed.Layout(3)).slot_rows.tolist() == [[1, -1, 0]]

    def weigh(self, step):
        given = np.float32([[8]]), np.float32([[0, -1]]), moed.Router(1, score="sigmoid")
        for out in (None, {"y": np.zeros((1, 1), np.float32)}):
            rows = self.call(step, "dispatch", *given, weigh_input=True, out=out)
            assert rows.y[0, 0] == pytest.approx(4)
            assert not {"weights", "row_weights"} & rows.as_dict().keys()
        assert self.call(step, "dispatch", *given, weigh_input=True, want=["weights"]).weights

    def forward(self, step):
        tensors = [tokens_of(self.model)[: step.get("tokens")]]
        if "ids" in step:
            ids = torch.tensor(step["ids"], dtype=torch.int32)
            tensors = [tensors[0][: len(ids)], ids, torch.full(ids.shape, 0.5)]
        x, named = tensors[0], {"layer": step.get("layer", 1)}
        named["routed_only"] = step.get("routed_only", False)
        if step.get("into"):
            named["out"] = {"x": self.buffers[-1].remote((1, x.shape[1]), x.dtype)}
            tensors = [x[:1]]
        batches = (
            zip(*(t.split(1) for t in tensors), strict=True)
            if step.get("one_by_one")
            else [tensors]
        )
        got = torch.cat([self.call(step, "forward", *batch, **named).x for batch in batches])

        # The layer in this process gives the bits of a whole server.
        layer = moed.load_layer(model_of(self.model), named["layer"])
        want = layer(*tensors, routed_only=named["routed_only"]).x
        assert (got.dtype, got.shape) == (x.dtype, x.shape)
        assert (got.double() - want.double()).norm() <= 1e-2 * want.double().norm()
        key = str([named, step.get("ids"), step.get("tokens")])
        if step.get("anew"):
            self.first_answers.clear()
        assert_same_bits(got, self.first_answers.setdefault(key, got))

    def ran(self, step):
        if "server" in step:
            load = self.direct(step).get_load("layer/1")
        else:
            load = self.call(step, "get_load", "layer/1")
        assert load["layer/1"].tolist() == step["counts"]

    def restart(self, step):
        server = self.server(step)
        server.stop(signal.SIGKILL)
        server.flags = self.flags_of(step)
        server.start()
        server.await_model()

    def load(self, step):
        load = self.call(step, "get_load", step.get("counter"), reset=step.get("reset", False))
        assert [counts.tolist() for counts in load.values()] == [step.get("counts")]

    def buffer(self, step):
        self.buffers.append(self.call(step, "create_buffer", 4096, lease=step.get("lease", 600)))

    def shared(self, step):
        orphan = Path(f"/dev/shm/moed-shared-test-{os.getpid()}")
        if step.get("orphan"):
            orphan.write_text("left")
        self.call(step, "create_shared_buffer", step["size"]).close()
        assert not orphan.exists()

    def use_buffers(self, step):
        logits = self.buffers[0].remote((1, 4), "float32")
        ids = self.buffers[-1].remote((1, 2), "int32", 256)
        self.call(step, "route", logits, ROUTER, out={"ids": ids})

    def map(self, step):
        with self.direct(step).create_buffer(4096) as theirs:
            self.call(step, "map_buffer", theirs.handle).close()

    def freeze(self, step):
        self.server(step).freeze()

    def thaw(self, step):
        self.server(step).process.send_signal(signal.SIGCONT)

    def kill(self, step):
        self.server(step).stop(signal.SIGKILL)

    def reach(self, step):
        direct = self.direct(step)
        eventually(lambda: self.route({"counter": "reached"}) or direct.get_load())

    def called(self, step):
        eventually(lambda: step["method"] in str(self.server(step).log()))

    def holds(self, step):
        direct = self.direct(step)
        eventually(lambda: direct.get_info()["buffers"]["buffers"] == step["buffers"])

    def outlive(self, step):
        """Waits until a handle that nobody renews has expired."""
        direct = self.direct(step)
        request = new_request("CreateBuffer", size=1, lease_seconds=step["lease"])
        direct._session.servers.home.start_call(request, 30).result()
        eventually(lambda: direct.get_info()["buffers"]["expired_handles"] > 0)


@pytest.mark.parametrize("client_type", [moed.Client, moed.AsyncClient])
@pytest.mark.parametrize("name", TABLE)
def test_ends_as_the_table_says(name, client_type, start_server, tmp_path):
    scenario = Scenario(TABLE[name], client_type, start_server, tmp_path)
    for step in TABLE[name]["steps"]:
        scenario.take(step)
