"""The ops in plain PyTorch, for the tests to compare with."""

import contextlib

import torch


def random_ids(tokens, experts, top_k, device="cpu"):
    return torch.rand(tokens, experts).argsort(dim=1)[:, :top_k].contiguous().to(device)


def mask_of(ids, experts):
    return ids.new_zeros((len(ids), experts), dtype=torch.bool).scatter_(1, ids.long(), True)


def row_slots(ids):
    """The flat slot that each row holds, when every choice has a row and nothing is padded."""
    return ids.flatten().argsort(stable=True)


def layer(x, ids, weights, matrices):
    """A MoE layer whose expert e is tanh(x @ matrices[e]). Other ids add nothing."""
    total = torch.zeros_like(x)
    for expert, matrix in enumerate(matrices):
        weight = (weights * (ids == expert)).sum(1, keepdim=True)
        total = total + weight * torch.tanh(x @ matrix)
    return total


def gradients(outputs, inputs):
    """Of a fixed random projection of the outputs."""
    generator = torch.Generator().manual_seed(1)
    loss = sum(
        (output.float() * torch.randn(output.shape, generator=generator).to(output.device)).sum()
        for output in outputs
    )
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def assert_same_with_gradients(got, want, inputs, **tolerances):
    torch.testing.assert_close(list(got), list(want), **tolerances)
    torch.testing.assert_close(gradients(got, inputs), gradients(want, inputs), **tolerances)


@contextlib.contextmanager
def never_waiting(device):
    """Makes PyTorch raise where it would wait for a GPU."""
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("default")
