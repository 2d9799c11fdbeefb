"""The kernels' list of ops and table of dtypes, as the native module gives them."""

from dataclasses import dataclass

from moed import _native


@dataclass(frozen=True)
class OpFields:
    """The names of an op's tensors, by role, and its options."""

    inputs: list[str]
    indices: list[str]  # inputs that hold whole numbers
    resident: list[str]  # inputs that hold a model's weights
    default_outputs: list[str]
    added_to: list[str]  # outputs that the kernels add to
    options: dict[str, str]  # each one's type: int, float, bool, str, dtype or a dataclass's name


OPS = {name: OpFields(**fields) for name, fields in _native.ops().items()}

# The server's API and moectl spell dtypes the short way, such as "bf16".
_LONG_NAMES = {short.lower(): name for name, short, _ in _native.dtypes()}


def dtype_name(dtype: object) -> str:
    """Gives "int64" for "int64", "i64", torch.int64, numpy.int64 and numpy.dtype("int64")."""
    if isinstance(dtype, str) and dtype in _LONG_NAMES:
        return _LONG_NAMES[dtype]
    return dtype.__name__ if isinstance(dtype, type) else str(dtype).removeprefix("torch.")
