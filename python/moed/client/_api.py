"""The messages of moed.v1, made from descriptors so that any version of protobuf will do."""

from collections.abc import MutableSequence
from functools import cache
from importlib import resources
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

Message: TypeAlias = Any

# A pool of its own, since the program may also import generated code for the same files.
_POOL = descriptor_pool.DescriptorPool()
_DESCRIPTORS = resources.files("moed.client").joinpath("moed_v1.binpb").read_bytes()
for _file in descriptor_pb2.FileDescriptorSet.FromString(_DESCRIPTORS).file:
    _POOL.AddSerializedFile(_file.SerializeToString())

METHODS = _POOL.FindServiceByName("moed.v1.Moe").methods_by_name


@cache
def message_type(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(f"moed.v1.{name}"))


def new_request(method: str, **fields: object) -> Message:
    return message_type(f"{method}Request")(**fields)


def method_of(request: Message) -> str:
    return str(request.DESCRIPTOR.name).removesuffix("Request")


def as_dict(message: Message) -> dict[str, Any]:
    """Every field of a message without maps. Unlike JSON, it keeps 64-bit integers as numbers."""
    fields = message.DESCRIPTOR.fields
    return {field.name: _plain(field, getattr(message, field.name)) for field in fields}


def _plain(field: Any, value: Any) -> Any:
    if isinstance(value, MutableSequence):
        return [_plain(field, each) for each in value]
    if field.message_type is not None:
        return as_dict(value)
    if field.enum_type is not None and (known := field.enum_type.values_by_number.get(value)):
        return known.name.rpartition("_")[2].lower()
    return value
