"""From an op's Python arguments to its request, and from its response to a result."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from moed import _native
from moed._frameworks import E2M1_PAIRS
from moed._op_list import OPS
from moed._options import GROUPS, Layout, check_router_inputs
from moed._results import Result
from moed.client import _arrays, _encoding
from moed.client._answer_form import AnswerForm
from moed.client._api import Message, message_type
from moed.client._buffers import RemoteTensor
from moed.client._ops import Op
from moed.client._servers import check_message_bytes

# A request has no field for these. The client checks `needs` itself. The others only save work on
# rows that are not in use, which a server leaves out or sets to zero.
_LOCAL_ONLY = ("unused_rows", "max_choices", "skip_padding", "needs")

_TRANSPOSED = (2, 3)  # in ScaleLayout

_TENSOR = message_type("Tensor")

# An output's name, and what makes its array from its elements.
_Output = tuple[str, Callable[[bytearray], Any]]

# Gives the place of an array that lies in a mapped buffer.
Locate = Callable[[Any], RemoteTensor | None]


@lru_cache(maxsize=256)
def _options_message(name: str, options: Any) -> Message:
    message = message_type(GROUPS[name].__name__)()
    for option in dataclasses.fields(options):
        value = getattr(options, option.name)
        if value is None or option.name in _LOCAL_ONLY:
            continue
        if (enum := message.DESCRIPTOR.fields_by_name[option.name].enum_type) is not None:
            prefix = enum.values[0].name.removesuffix("UNSPECIFIED")
            known = {each.name.removeprefix(prefix).lower(): each for each in enum.values[1:]}
            if value not in known:
                expected = ", ".join(known)
                raise ValueError(f"{name}.{option.name}: is {value!r}; expected one of {expected}")
            value = known[value].number
        try:
            setattr(message, option.name, value)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}.{option.name}: {error}") from None
    return message


def _write_slice(place: RemoteTensor, message: Message) -> None:
    message.handle, message.offset, message.size = place.handle, place.offset, place.nbytes


def _fixes_rows(arguments: Mapping[str, Any]) -> bool:
    layout = arguments.get("layout") or Layout()
    return (
        arguments.get("slot_rows") is not None or layout.rows is not None or layout.pad_to_capacity
    )


def _fits(shape: tuple[int, ...], room: tuple[int, ...], spare_axis: int) -> bool:
    return len(shape) == len(room) and all(
        size <= most if axis == spare_axis else size == most
        for axis, (size, most) in enumerate(zip(shape, room, strict=True))
    )


class OpCall:
    """All of a call but its arrays' elements."""

    def __init__(
        self, op: Op, arguments: Mapping[str, Any], load_counter: str | None, locate: Locate | None
    ) -> None:
        self.request = getattr(message_type("ExchangeRequest")(), op.name)  # without `inline`
        self.inline: dict[str, _encoding.TensorField] = {}
        self._op = op
        self._places: list[RemoteTensor] = []  # they keep their buffers until the answer
        self._locate = locate
        self._inline_bytes = 0
        self._like: Any = None  # an empty array whose kind and device the outputs take
        self._narrow: set[str] = set()
        self._out: Mapping[str, Any] = {}
        self._shared_gpus: set[int] = set()
        self._form: tuple[AnswerForm, Message, list[_Output]] | None = None

        if "router" in arguments:
            check_router_inputs(arguments)
        self._weighed = arguments.get("weigh_input") and not arguments.get("want")
        for name, value in arguments.items():
            if value is not None and name != "out" and name not in _LOCAL_ONLY:
                self._set(name, value)
        if arguments.get("out") is not None:
            self._place_outputs(arguments["out"], arguments)
        if load_counter and hasattr(self.request, "load_counter"):
            self.request.load_counter = load_counter
        # The server does not wait for this process's CUDA streams, so they must finish first.
        for gpu in self._shared_gpus:
            sys.modules["torch"].cuda.current_stream(gpu).synchronize()
        self._locate = None  # it would keep the client alive
        self.handles = [place.handle for place in self._places]
        self.is_reusable = not self._places and arguments.get("out") is None
        self._options: bytes = self.request.SerializeToString()
        size = len(self._options) + sum(field.size for field in self.inline.values())
        self.envelope = _encoding.envelope(op.name, size)

    @property
    def repeatable(self) -> bool:
        # A first attempt could still use a buffer after the second one's answer has handed it back.
        return not self._places and not getattr(self.request, "load_counter", "")

    def pieces(self, arguments: Mapping[str, Any]) -> list[bytes]:
        """The serialized request: its options, then a header and the elements of each `inline`."""
        pieces = [self._options]
        for name, field in self.inline.items():
            value = arguments[name]
            if name in self._narrow:
                value = _arrays.widen_indices(name, value)
            data = value.tobytes() if type(value) is np.ndarray else _arrays.to_bytes(value)
            pieces += field.header, data
        return pieces

    def result(self, response: Message) -> Result[Any]:
        return self.result_of(*self._outputs_of(response))

    def result_on_stream(self, raw: bytes, _address: str) -> Result[Any]:
        _, outputs, elements = self.read_from_stream(raw)
        return self.result_of(outputs, elements)

    def read_from_stream(self, raw: bytes) -> tuple[Message, list[_Output], Sequence[bytes]]:
        """Gives the response, which may lack its elements, and the arguments of `result_of`."""
        if self._form is not None:
            form, response, outputs = self._form
            if (elements := form.elements(raw)) is not None:
                return response, outputs, elements
        response = getattr(_encoding.from_stream(raw), self._op.name)
        outputs, elements = self._outputs_of(response)
        if self.is_reusable and not self._form and (found := AnswerForm.find(raw, elements)):
            for name, _ in outputs:
                getattr(response, name).ClearField("data")
            # A copy, since a parsed message keeps all the bytes that it was given.
            self._form = found, response.FromString(response.SerializeToString()), outputs
        return response, outputs, elements

    def result_of(self, outputs: list[_Output], elements: Sequence[bytes]) -> Result[Any]:
        result = object.__new__(self._op.result_type)
        for index, (name, make) in enumerate(outputs):
            setattr(result, name, make(bytearray(elements[index])))
        return result._without_weights() if self._weighed else result

    def _outputs_of(self, response: Message) -> tuple[list[_Output], Sequence[bytes]]:
        outputs: list[_Output] = []
        elements = []
        for field, tensor in response.ListFields():
            if type(tensor) is _TENSOR:
                name, dtype = field.name, _arrays.BY_API_NUMBER[tensor.dtype]
                shape = tuple(tensor.shape[:])
                if name in self._out:
                    outputs.append((name, partial(self._fill_output, name, dtype, shape)))
                else:
                    outputs.append((name, _arrays.maker(dtype, shape, self._like)))
                elements.append(tensor.data)
        return outputs, elements

    def _set(self, name: str, value: Any) -> None:
        field = getattr(self.request, name)
        if type(field) is _TENSOR:
            self._write_input(name, value, field)
        elif name in GROUPS:
            if not isinstance(value, GROUPS[name]):
                expected = GROUPS[name].__name__
                raise TypeError(f"{name}: is a {type(value).__name__}; expected a moed.{expected}")
            field.CopyFrom(_options_message(name, value))
            field.SetInParent()
        elif name == "want":
            field.extend([value] if isinstance(value, str) else value)
        elif name.endswith("_dtype"):
            setattr(self.request, name, _arrays.find_dtype(name, value).api_number)
        else:
            try:
                setattr(self.request, name, value)
            except (TypeError, ValueError) as error:
                raise type(error)(f"{name}: {error}") from None

    def _find_in_buffer(self, name: str, value: Any) -> RemoteTensor | None:
        place: RemoteTensor | None
        if isinstance(value, RemoteTensor):
            place = value
        else:
            _arrays.check_array(name, value)
            _arrays.find_dtype(name, value.dtype)
            if self._like is None:
                self._like = value.new_empty(0) if _arrays.is_torch(value) else np.empty(0)
            place = self._locate(value) if self._locate else None
            if place is not None and (gpu := _arrays.cuda_device(value)) is not None:
                self._shared_gpus.add(gpu)
        if place is not None:
            self._places.append(place)
        return place

    def _write_input(self, name: str, value: Any, tensor: Message) -> None:
        if name in OPS[self._op.name].indices and _arrays.is_array(value):
            given, value = value, _arrays.widen_indices(name, value)
            if value is not given:
                self._narrow.add(name)
        place = self._find_in_buffer(name, value)
        dtype, shape = _arrays.find_dtype(name, value.dtype), tuple(value.shape)
        if max(shape, default=0) >= 2**31:
            raise ValueError(f"{name}: has shape {list(shape)}; expected sizes below 2^31")
        if place is not None:
            tensor.dtype, tensor.shape[:] = dtype.api_number, shape
            _write_slice(place, tensor.buffer)
        else:
            self._inline_bytes += value.nbytes
            check_message_bytes(name, self._inline_bytes)
            self.inline[name] = _encoding.tensor_field(self.request.__class__, name, dtype, shape)

    def _place_outputs(self, out: object, arguments: Mapping[str, Any]) -> None:
        if not isinstance(out, Mapping):
            raise TypeError(f"out: is a {type(out).__name__}; expected a dict of tensors")
        self._out = dict(out)
        inline = []
        for name, value in out.items():
            field = f"out[{name!r}]"
            place = self._find_in_buffer(field, value)
            if not isinstance(value, RemoteTensor):
                _arrays.check_writable(field, value)
            pitch_varies = self._rows_axis(name) == 1 and not _fixes_rows(arguments)
            if pitch_varies and isinstance(value, RemoteTensor):
                raise ValueError(
                    f"{field}: the pitch of transposed scales follows num_rows; to put them in a "
                    "buffer, fix it with layout.rows"
                )
            if place is None or pitch_varies or self._is_added_to(name, value):
                inline.append(name)
            else:
                _write_slice(place, self.request.into[name])
        if inline:
            # A request gets only the outputs in its `want`, so the default ones are named too.
            wanted = [*self.request.want] or self._default_outputs(arguments)
            self.request.want[:] = dict.fromkeys(wanted + inline)

    def _is_added_to(self, name: str, given: object) -> bool:
        """Whether the client must add to `given`, since a server can add only to its buffers."""
        return name in OPS[self._op.name].added_to and not isinstance(given, RemoteTensor)

    def _rows_axis(self, output: str) -> int:
        """The axis along which the server may return less than the output's bound."""
        if output != "row_scales" or not hasattr(self.request, "transpose_scales"):
            return 0
        transposed = self.request.quantization.scale_layout in _TRANSPOSED
        return int(self.request.transpose_scales or transposed)

    def _default_outputs(self, arguments: Mapping[str, Any]) -> list[str]:
        if self._op.name == "forward":  # describing it would take the server's weights
            return ["x"]
        described = {name: value for name, value in arguments.items() if name != "out"}
        for name, value in described.items():
            if name.endswith("_dtype") and value is not None:
                described[name] = _arrays.find_dtype(name, value).name
            elif name in OPS[self._op.name].indices and _arrays.is_array(value):
                described[name] = "int32", tuple(value.shape)
            elif isinstance(value, RemoteTensor) or _arrays.is_array(value):
                described[name] = _arrays.find_dtype(name, value.dtype).name, tuple(value.shape)
        if described.get("mask") is not None and described.get("layout") is not None:
            # Only a local op needs this bound, and any value gives the same names.
            described["layout"] = dataclasses.replace(described["layout"], max_choices=1)
        # A server leaves out the weights that it has applied.
        applied = ("weights", "row_weights") if arguments.get("weigh_input") else ()
        return [name for name in _native.describe(self._op.name, described) if name not in applied]

    def _fill_output(
        self, name: str, dtype: _arrays.Dtype, shape: tuple[int, ...], data: bytearray
    ) -> Any:
        given = self._out[name]

        # In a buffer the server leaves no gaps, so only the first axis can have room to spare.
        axis = 0 if name in self.request.into else self._rows_axis(name)
        fits = _fits(shape, tuple(given.shape), axis)
        held = _arrays.find_dtype(name, given.dtype)
        if (held.name, dtype.name) == ("uint8", E2M1_PAIRS):
            dtype = held
        if held != dtype or not fits:
            raise ValueError(
                f"out[{name!r}]: is {given.dtype} {list(given.shape)}, but the output is "
                f"{dtype.name} {list(shape)}"
            )
        if isinstance(given, RemoteTensor):
            return dataclasses.replace(given, shape=shape)

        view = given[tuple(map(slice, shape))]
        if self._is_added_to(name, given):
            view += _arrays.maker(dtype, shape, given)(data)
        elif name not in self.request.into:
            view[...] = _arrays.maker(dtype, shape, given)(data)
        return view
