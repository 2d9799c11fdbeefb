"""The servers of one model: finds those that hold a layer, and keeps their checkpoint the same.

What a server holds is asked once. Each call names what it expects there, so a server that has been
replaced refuses it, and only then are the servers asked again.
"""

import collections
import contextlib
import itertools
import random
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from moed.client._api import Message, as_dict, new_request
from moed.client._errors import (
    DeadlineExceededError,
    InvalidArgumentError,
    ServerError,
    UnavailableError,
    UnreachableError,
    error_for,
)
from moed.client._holdings import Holding, Split, UncoveredError, split_of
from moed.client._op_call import OpCall
from moed.client._server import Server
from moed.client._servers import Call, CallOptions, Through, seconds_until, wait_to_retry
from moed.client._shards import forward_on_shards, is_partial
from moed.client._steps import Steps, together

# How soon new replicas behind a name get calls.
_RESOLVE_SECONDS = 5

_EARLIER = "this client's earlier answers came from"


@dataclass(frozen=True)
class _Errand:
    call: OpCall
    pieces: Sequence[bytes]
    options: CallOptions
    deadline: float | None
    through: Through | None
    turn: int


def info_of(response: Message) -> dict[str, Any]:
    return as_dict(response) if response.HasField("model") else {**as_dict(response), "model": None}


class Pool:
    def __init__(self, listed: list[Server]) -> None:
        self._listed = listed
        self.is_one_server = len(listed) == 1 and not listed[0].is_balanced
        # By address. An address that gRPC balances gives way to its members once a call has failed,
        # since they may not be replicas. The dict is replaced, never changed.
        self._servers = {server.address: server for server in listed}
        self._resolve_at: float | None = None
        self._first_answer: dict[str, str] = {}
        # Each layer takes its own turns, or a walk through the layers could miss some replicas.
        first = random.SystemRandom().randrange(1 << 30)
        self._turns: dict[int, Iterator[int]] = collections.defaultdict(
            lambda: itertools.count(first)
        )

    def forward(
        self,
        call: OpCall,
        pieces: Sequence[bytes],
        options: CallOptions,
        through: Through | None = None,
        turn: int | None = None,
    ) -> Steps[Message]:
        """Gives the whole layer's answer to a call that names no buffer."""
        deadline, layer = options.deadline(), call.request.layer
        if len(self._listed) == 1 and self._resolve_at is None:
            only = Call(call.request, self._listed, True, pieces=lambda _: pieces, through=through)
            try:
                response, server = yield from only.run(options, deadline)
                if not is_partial(response):
                    return self.checked(call, response, server.address)
            except ServerError as failure:
                if self.is_one_server or failure.code != "FAILED_PRECONDITION":
                    raise
            self._resolve()
        elif self._resolve_at is not None and time.monotonic() > self._resolve_at:
            self._resolve()

        turn = next(self._turns[layer]) if turn is None else turn
        once = replace(options, wait_for_server=False) if options.wait_for_server else options
        errand = _Errand(call, pieces, once, deadline, through, turn)
        to_ask = [each for each in self._servers.values() if not (each.holding or each.is_down)]
        for attempt in itertools.count():
            _, absent = yield from _survey(to_ask, once, deadline)
            try:
                return (yield from self._forward_as_known(errand, absent))
            except ServerError as failure:
                unavailable = isinstance(failure, UnavailableError)
                if not unavailable and failure.code != "FAILED_PRECONDITION":
                    raise
                if attempt > 0:
                    if not unavailable:
                        raise
                    yield from wait_to_retry(options, deadline, failure)
            self._resolve()
            to_ask = [*self._servers.values()]
        raise AssertionError("unreachable")

    def get_infos(self, options: CallOptions) -> Steps[dict[str, dict[str, Any]]]:
        deadline, once = options.deadline(), replace(options, wait_for_server=False)
        while True:
            servers = [*self._members().values()]
            infos, absent = yield from _survey(servers, once, deadline)
            if infos and not (options.wait_for_server and len(infos) < len(servers)):
                return infos
            try:
                yield from wait_to_retry(options, deadline, absent[0])
            except DeadlineExceededError:
                if infos:
                    return infos
                raise

    def checked(self, call: OpCall, response: Message, address: str) -> Message:
        """Refuses a part of a layer, and an answer from another checkpoint than the first one."""
        first = self._first_answer.setdefault("fingerprint", response.fingerprint)
        if response.fingerprint != first:
            raise _another_checkpoint(address, response.fingerprint, _EARLIER, first)
        if call.handles and is_partial(response):
            raise InvalidArgumentError(
                f"layer: {address} holds only a shard of layer {call.request.layer}, but the call "
                "names a buffer, which belongs to one server; pass plain arrays"
            )
        return response

    def _members(self) -> dict[str, Server]:
        members = []
        for server in self._listed:
            try:
                members += server.members(self._servers)
            except UnreachableError:
                members.append(server)
        return {server.address: server for server in members}

    def _resolve(self) -> None:
        if any(server.is_balanced for server in self._listed):
            self._resolve_at = time.monotonic() + _RESOLVE_SECONDS
            self._servers = self._members()

    def _forward_as_known(self, errand: _Errand, absent: list[ServerError]) -> Steps[Message]:
        servers, call = self._servers, errand.call
        layer = call.request.layer
        holdings = self._holdings(servers, call.request.fingerprint)
        try:
            split = _working_split(layer, holdings, servers)
        except UncoveredError as uncovered:
            is_a_layer = any(layer in held.moe_layers for held in holdings.values())
            if absent and not holdings:
                raise _as_unavailable(absent[0]) from None
            if absent and is_a_layer:
                raise UnavailableError(f"{uncovered}; {absent[0]}") from None
            if is_a_layer and any(each.address.startswith("dns:") for each in self._listed):
                raise UnavailableError(str(uncovered)) from None  # a name may list it later
            if not is_a_layer:  # any server's error says which layers there are, if any
                anyone = sorted(servers.values(), key=lambda server: server.is_down)
                stray = Call(call.request, anyone, True, pieces=lambda _: errand.pieces)
                yield from stray.run(errand.options, errand.deadline)
            raise error_for(uncovered.code, str(uncovered)) from None
        parts = split.parts

        def ask(shard: int, pieces: Sequence[bytes]) -> Steps[Message]:
            def addressed(server: Server) -> Sequence[bytes]:
                held = holdings[server.address]
                return *pieces, _expectations(held.fingerprint, held.digest)

            replicas = [servers[address] for address in split.replicas[shard]]
            start = errand.turn % len(replicas)
            replicas = sorted(replicas[start:] + replicas[:start], key=lambda each: each.is_down)
            sent = Call(
                call.request, replicas, True, pieces=addressed, through=errand.through, flees=True
            )
            try:
                response, server = yield from sent.run(errand.options, errand.deadline)
            except (UnavailableError, DeadlineExceededError) as failure:
                if len(parts) == 1:
                    raise
                raise type(failure)(f"{parts[shard].name} of layer {layer}: {failure}") from None
            return self.checked(call, response, server.address)

        if len(parts) == 1:
            return (yield from ask(0, errand.pieces))
        return (yield from forward_on_shards(call, errand.pieces, parts, ask))

    def _holdings(self, servers: dict[str, Server], asked_for: str) -> dict[str, Holding]:
        """Gives what the servers were last known to hold, which must be of one checkpoint."""
        expected, source = asked_for, "the call asks for"
        if not expected:
            expected, source = self._first_answer.get("fingerprint", ""), _EARLIER
        holdings = {}
        for server in sorted(servers.values(), key=lambda server: server.is_down):
            if server.is_down:
                server.probe()
            if (held := server.holding) is None or not held.fingerprint:
                continue
            if not expected:
                expected, source = held.fingerprint, f"{server.address} holds"
            if held.fingerprint == expected:
                holdings[server.address] = held
            elif not server.is_down:
                raise _another_checkpoint(server.address, held.fingerprint, source, expected)
        return {address: holdings[address] for address in servers if address in holdings}


def _working_split(layer: int, holdings: dict[str, Holding], servers: dict[str, Server]) -> Split:
    """Goes to shards while all whole servers are down."""
    split = split_of(layer, holdings)
    if len(split.parts) == 1 and all(servers[at].is_down for at in split.replicas[0]):
        with contextlib.suppress(UncoveredError):
            others = {at: held for at, held in holdings.items() if at not in split.replicas[0]}
            return split_of(layer, others)
    return split


def _as_unavailable(failure: ServerError) -> ServerError:
    return failure if isinstance(failure, UnavailableError) else UnavailableError(str(failure))


def _another_checkpoint(address: str, found: str, source: str, expected: str) -> ServerError:
    return error_for(
        "FAILED_PRECONDITION",
        f"fingerprint: {address} holds another checkpoint, {found}, but {source} {expected}",
    )


@lru_cache(maxsize=256)
def _expectations(fingerprint: str, holding: str) -> bytes:
    request = new_request("Forward", fingerprint=fingerprint, holding=holding)
    return bytes(request.SerializeToString())


def _survey(
    servers: list[Server], options: CallOptions, deadline: float | None
) -> Steps[tuple[dict[str, dict[str, Any]], list[ServerError]]]:
    """Asks the servers at once. Gives the answers by address, and why some cannot take calls."""
    answers = yield from together([_ask(server, options, deadline) for server in servers])
    infos, absent = {}, []
    for server, answer in zip(servers, answers, strict=True):
        if isinstance(answer, ServerError):
            absent.append(answer)
            continue
        infos[server.address] = answer
        if _is_loading(answer):
            absent.append(UnavailableError(f"{server.address}: is still loading its weights"))
    return infos, absent


def _ask(
    server: Server, options: CallOptions, deadline: float | None
) -> Steps[dict[str, Any] | ServerError]:
    """Notes what a server holds. One that cannot take calls is asked again once it is healthy."""
    # A frozen server must leave the call time to use the others.
    patience = server.connect_timeout
    if (remaining := seconds_until(deadline)) is not None:
        patience = min(patience, max(round(remaining / 2, 3), 0.001))
    call = Call(new_request("GetInfo"), [server], repeatable=True)
    try:
        response, _ = yield from call.run(replace(options, timeout=patience))
    except (UnavailableError, DeadlineExceededError) as failure:
        server.is_down, server.holding = True, None
        return failure
    info = info_of(response)
    server.is_down = loading = _is_loading(info)
    server.holding = None if loading else Holding.from_info(info)
    return info


def _is_loading(info: dict[str, Any]) -> bool:
    return info["model"] is not None and not info["model"]["loaded"]
