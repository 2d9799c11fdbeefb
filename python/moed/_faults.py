"""Checks values on a GPU without waiting for it. A failed check raises at a later call."""

import sys
from collections import deque
from typing import Any

from moed import _native

_NOT_ARRIVED = 2

# Each holds a byte of pinned memory, into which the GPU copies a check's outcome, and a message.
pending: deque[tuple[Any, str]] = deque()


def require(condition: Any, message: str) -> None:
    """Raises ValueError if the PyTorch scalar `condition` is false: on a GPU, at a later call."""
    torch = sys.modules["torch"]
    if not condition.is_cuda:
        if not condition:
            raise ValueError(message)
    elif torch.cuda.is_current_stream_capturing():
        # No Python runs when a graph is replayed, so only the GPU itself can stop the work.
        torch._assert_async(condition, message)
    else:
        outcome = torch.empty((), dtype=torch.uint8, device="cpu", pin_memory=True)
        outcome.fill_(_NOT_ARRIVED).copy_(condition.view(torch.uint8), non_blocking=True)
        pending.append((outcome.numpy(), message))


def raise_pending() -> None:
    for _ in range(len(pending)):
        try:
            outcome, message = pending.popleft()
        except IndexError:  # another thread took the rest
            return
        value = outcome.item()
        if value == _NOT_ARRIVED:
            pending.append((outcome, message))
        elif not value:
            raise ValueError(f"{message} (found on the GPU by an earlier call)")


def check_faults() -> None:
    """Waits for the GPUs that moed has used, and raises ValueError if a kernel met a bad value."""
    _native.check_faults()
    raise_pending()
