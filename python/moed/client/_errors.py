"""An exception for each kind of status. Each is also the built-in one that it resembles."""


class ServerError(Exception):
    """A call that failed. `code` is the name of its gRPC status, such as "INTERNAL"."""

    code = "UNKNOWN"


class InvalidArgumentError(ServerError, ValueError):
    """Bad input. The message starts with the field."""

    code = "INVALID_ARGUMENT"


class NotFoundError(ServerError, LookupError):
    """An unknown load counter, or a buffer that is closed, has expired or died with its server."""

    code = "NOT_FOUND"


class ResourceExhaustedError(ServerError):
    """A limit of the server, or overload."""

    code = "RESOURCE_EXHAUSTED"


class UnavailableError(ServerError, ConnectionError):
    """No server could be reached, or one went away during the call."""

    code = "UNAVAILABLE"


class DeadlineExceededError(ServerError, TimeoutError):
    """No answer within the timeout."""

    code = "DEADLINE_EXCEEDED"


class AccessError(ServerError, PermissionError):
    """A missing or wrong token, or memory that this connection may not share."""

    code = "PERMISSION_DENIED"


class UnreachableError(UnavailableError):
    """The call never left this process, so it can be sent elsewhere whatever it does."""


_BY_CODE: dict[str, type[ServerError]] = {
    "INVALID_ARGUMENT": InvalidArgumentError,
    "NOT_FOUND": NotFoundError,
    "RESOURCE_EXHAUSTED": ResourceExhaustedError,
    "UNAVAILABLE": UnavailableError,
    "DEADLINE_EXCEEDED": DeadlineExceededError,
    "PERMISSION_DENIED": AccessError,
    "UNAUTHENTICATED": AccessError,
}


def error_for(code: str, message: str) -> ServerError:
    error = _BY_CODE.get(code, ServerError)(message)
    error.code = code
    return error
