"""What only the Python clients can get wrong. The rest is in test_client_scenarios.py."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from served import eventually

import moed
from moed.client import _addresses

pytest_plugins = ["client_fixtures"]


def test_addresses_are_read_as_the_table_says(repository):
    """The C++ client reads the same table. Nothing connects to these addresses."""
    table = json.loads((repository / "tests/client/addresses.json").read_text())
    both = table["on_this_host"] + table["elsewhere"]
    assert [*filter(_addresses.stays_on_host, both)] == table["on_this_host"]
    for given, target in table["targets"].items():
        assert _addresses.split(given) == [target]


def test_a_path_object_is_a_socket(server):
    assert moed.Client(Path(server.unix.removeprefix("unix:"))).get_info()["server_id"]


def test_a_negated_view_keeps_its_sign_wherever_it_lies(client):
    rows = torch.tensor([[0]])
    with client.create_shared_buffer(16) as buffer:
        mapped = buffer.torch((1, 2), "float32").copy_(torch.tensor([[1.0, 2.0]]))
        for y in (mapped._neg_view(), mapped.clone()._neg_view()):
            assert client.unpermute(y, rows).x.tolist() == [[-1, -2]]
        with pytest.raises(ValueError, match=r"^out\['x'\]: "):
            client.unpermute(mapped.clone(), rows, out={"x": mapped._neg_view()})


class Wrapper(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise NotImplementedError


def test_what_does_not_hold_its_elements_is_refused(client):
    for x, words in [
        (torch.ones(1, 128, device="meta"), "meta device"),
        (torch.ones(1, 128).to_sparse(), "sparse"),
        (torch.Tensor._make_wrapper_subclass(Wrapper, (1, 128)), "is a Wrapper"),
        (np.ma.masked_equal(np.ones((1, 128), np.float32), 1), "masked"),
        (np.ones((1, 128), ">f4"), "has dtype >f4"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^x: .*{words}"):
            client.quantize(x)


@pytest.mark.parametrize("dtype", ["uint8", "int16", "uint16"])
def test_narrow_ids_keep_their_values(client, dtype):
    for ids in (np.array([[255, 0]], dtype), torch.tensor([[255, 0]], dtype=getattr(torch, dtype))):
        assert client.plan(ids, moed.Layout(256)).row_experts.tolist() == [0, 255]


def test_a_cancelled_task_leaves_no_buffer(start_server):
    server = start_server()
    client, observer = moed.AsyncClient(server.unix), moed.Client(server.unix)

    def held():
        return observer.get_info()["buffers"]["buffers"]

    async def main():
        await client.get_info()  # connects
        task = asyncio.create_task(client.create_buffer(1, lease=600))
        await asyncio.sleep(0)
        eventually(lambda: held() == 1)  # which keeps the loop from passing the answer on
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task

    asyncio.run(main())
    eventually(lambda: held() == 0)


FORKS = """
import os, signal, sys, moed

client = moed.Client(sys.argv[1], timeout=None)
stream, buffer = client.stream(), client.create_buffer(4)
tensor, answer = buffer.remote([4], "uint8"), stream.ping()
answer.result()
if os.fork() == 0:
    signal.alarm(30)
    refused = 0
    for use in (client.get_info, stream.ping, answer.result, lambda: client.read(tensor)):
        try:
            use()
        except RuntimeError as error:
            refused += "forked" in str(error)
    del tensor
    buffer.close(), stream.close(), client.close()
    os._exit(refused != 4)
assert os.wait()[1] == 0
assert client.read(tensor).tolist() == [0] * 4
"""


def test_what_a_forked_child_inherits_fails_and_stays_the_parents(start_server):
    subprocess.run([sys.executable, "-c", FORKS, start_server().unix], check=True, timeout=120)


def test_generated_stubs_work_beside_the_package(start_server, repository, tmp_path):
    protos = [str(path) for path in (repository / "proto").glob("moed/v1/*.proto")]
    protoc = ["protoc", f"-I{repository}/proto", f"--python_out={tmp_path}"]
    subprocess.run(protoc + protos, check=True)
    (tmp_path / "main.py").write_text(
        "import sys, grpc, moed\n"
        "from moed.v1 import info_pb2\n"
        "call = grpc.insecure_channel(sys.argv[1]).unary_unary('/moed.v1.Moe/GetInfo')\n"
        "info = info_pb2.GetInfoResponse.FromString(call(b''))\n"
        "assert info.server_id == moed.Client(sys.argv[1]).get_info()['server_id']\n"
    )
    subprocess.run([sys.executable, tmp_path / "main.py", start_server().unix], check=True)
