import pytest
import torch
from served import Server

import moed


@pytest.fixture(scope="session")
def shared_servers():
    servers = {}
    yield servers
    for server in servers.values():
        server.close()


@pytest.fixture
def server(shared_servers, device):
    if device.type not in shared_servers:
        shared_servers[device.type] = Server("--drain-seconds=0", device=device.type)
    return shared_servers[device.type]


@pytest.fixture
def client(server):
    with moed.Client(server.unix) as client:
        yield client


@pytest.fixture
def start_server():
    """For a test's own servers."""
    servers = []

    def start(*flags, device="cpu"):
        servers.append(Server("--drain-seconds=0", *flags, device=device))
        return servers[-1]

    yield start
    for server in servers:
        server.close()


@pytest.fixture
def serve_model(start_server):
    def serve(model, *flags, device="cpu"):
        server = start_server(f"--model={model}", *flags, device=device)
        server.await_model()
        return server

    return serve


@pytest.fixture
def x(device):
    return torch.randn(13, 128, device=device).bfloat16()


@pytest.fixture
def logits(device):
    return torch.randn(13, 8, device=device)
