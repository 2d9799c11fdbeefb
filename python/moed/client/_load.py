"""Load counters. Calls take turns, so a counter is the sum over all servers."""

from dataclasses import replace
from typing import Any

import numpy as np

from moed.client._addresses import nobody_listens
from moed.client._api import Message, new_request
from moed.client._errors import NotFoundError, UnreachableError, error_for
from moed.client._server import PROBE_SECONDS, Server
from moed.client._servers import Call, CallOptions, Servers
from moed.client._steps import Steps


def sum_load(
    servers: Servers, options: CallOptions, name: str | None, reset: bool, remove: bool
) -> Steps[dict[str, Any]]:
    deadline = options.deadline()
    # Some server must answer, and this waits for one if the caller has asked for that.
    yield from Call(new_request("GetInfo"), servers.home_first(), True).run(options, deadline)
    options = replace(options, wait_for_server=False)
    running = yield from _distinct(servers.home_first(), options, deadline)
    if reset and not remove:
        # A sum that cannot be made must fail before any of its parts is zeroed.
        yield from _gather(running, new_request("GetLoad", name=name), options, deadline)
    request = new_request("GetLoad", name=name, reset=reset, remove=remove)
    return (yield from _gather(running, request, options, deadline))


def _distinct(
    listed: list[Server], options: CallOptions, deadline: float | None
) -> Steps[list[Server]]:
    """Lists each running server once, even if several of the addresses lead to it."""
    by_id: dict[str, Server] = {}
    for server in [member for each in listed for member in each.members({})]:
        try:
            info, _ = yield from Call(new_request("GetInfo"), [server], True).run(options, deadline)
        except UnreachableError:
            # A server that has gone took its counts along. One that is only out of reach still has
            # them, and a sum without them would be too small.
            if not nobody_listens(server.address, PROBE_SECONDS):
                raise
        else:
            by_id.setdefault(info.server_id, server)
    if not by_id:
        raise UnreachableError(f"no server is left at {listed[0].address}")
    return [*by_id.values()]


def _gather(
    servers: list[Server], request: Message, options: CallOptions, deadline: float | None
) -> Steps[dict[str, Any]]:
    parts: dict[str, list[Any]] = {}
    for server in servers:
        call = Call(request, [server], repeatable=not (request.reset or request.remove))
        try:
            response, _ = yield from call.run(options, deadline)
        except NotFoundError:  # no call with that counter has had its turn there
            if server is servers[-1] and not parts:
                raise
        else:
            for counter in response.counters:
                parts.setdefault(counter.name, []).append(np.array(counter.counts, np.int64))
    for name, counts in parts.items():
        if len(sizes := sorted({len(each) for each in counts})) > 1:
            raise error_for(
                "FAILED_PRECONDITION",
                f"load counter {name}: has {sizes[0]} experts on one server and {sizes[1]} on "
                "another",
            )
    return {name: np.sum(parts[name], axis=0) for name in sorted(parts)}
