"""`tf.train.Example` and the label map's text, from message types that are built here."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from ocl_ops.arrays import Array
from ocl_ops.errors import BadSample

Values = Array | list[bytes]


class ClassItem(NamedTuple):
    """One item of a label map."""

    id: int
    name: str
    display_name: str = ""


# Message -> its fields, numbered from 1. "*" repeats. An entry's value stays bytes until it is
# asked for, so a feature that nobody reads costs nothing.
_MESSAGES = {
    "Example": ["Features features", "bytes feature_lists"],
    "Features": ["*Entry feature"],
    "Entry": ["string key", "bytes value"],
    "Feature": ["Bytes bytes_list", "Floats float_list", "Integers int64_list"],
    "Bytes": ["*bytes value"],
    "Floats": ["*float value"],
    "Integers": ["*int64 value"],
    "LabelMap": ["*Item item"],
    "Item": ["string name", "int64 id", "string display_name"],
}


def _build() -> dict[str, Any]:
    file = descriptor_pb2.FileDescriptorProto(name="ocl_ops.proto", syntax="proto3")
    for message, fields in _MESSAGES.items():
        built: Any = file.message_type.add(name=message)
        for number, (type_, name) in enumerate(map(str.split, fields), start=1):
            label, type_ = "REPEATED" if type_[0] == "*" else "OPTIONAL", type_.lstrip("*")
            typed = (
                {"type_name": type_} if type_ in _MESSAGES else {"type": f"TYPE_{type_.upper()}"}
            )
            built.field.add(name=name, number=number, label=f"LABEL_{label}", **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(n)) for n in _MESSAGES}


_TYPES = _build()


class Example(Mapping[str, Values]):
    """A record's features: (N,) int64, (N,) float32 or a list of bytes."""

    def __init__(self, record: bytes) -> None:
        message = _parse("Example", record)
        if message.feature_lists:
            raise BadSample("not a tf.train.Example", "it is a SequenceExample")
        self._entries = {entry.key: entry for entry in message.features.feature}

    def __getitem__(self, name: str) -> Values:
        for field, values in _parse("Feature", self._entries[name].value).ListFields():
            if field.name == "bytes_list":
                return list(values.value)
            return np.asarray(values.value, np.float32 if field.name == "float_list" else np.int64)
        return []

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        return len(self._entries)

    def joined(self, name: str) -> Array | bytes:
        """Numbers as they are, or the bytes of all entries end to end."""
        wire = self._entries[name].value
        # CLEVR has an entry for each byte, which would be a million Python objects. On the wire,
        # past the list's tag and length, each is 0x0A, 0x01 and the byte.
        start = 2 + next((at for at, byte in enumerate(wire[1:11]) if byte < 0x80), 0)
        count, rest = divmod(len(wire) - start, 3)
        if wire[:1] == b"\n" and wire[start : start + 2] == b"\n\x01" and not rest:
            entries = np.frombuffer(wire, np.uint8, offset=start).reshape(count, 3)
            if (entries[:, 0] == 0x0A).all() and (entries[:, 1] == 1).all():
                return entries[:, 2].tobytes()
        values = self[name]
        return b"".join(values) if isinstance(values, list) else values

    def describe(self) -> str:
        """Each feature with its type and length, for a message."""

        def one(name: str) -> str:
            if isinstance(values := self[name], list):
                return f"{name} (bytes x {len(values)}, {sum(map(len, values))} in all)"
            return f"{name} ({values.dtype} x {len(values)})"

        return ", ".join(map(one, self)) or "no features"


def serialize(features: Mapping[str, Values]) -> bytes:
    """The inverse of `Example`."""
    entries = []
    for name, values in features.items():
        kind = (
            "bytes" if isinstance(values, list) else {"f": "float", "i": "int64"}[values.dtype.kind]
        )
        feature = _TYPES["Feature"](**{f"{kind}_list": {"value": values}})
        entries.append({"key": name, "value": feature.SerializeToString()})
    return bytes(_TYPES["Example"](features={"feature": entries}).SerializeToString())


def parse_label_map(text: str) -> list[ClassItem]:
    """Raises `text_format.ParseError`."""
    items = text_format.Parse(text, _TYPES["LabelMap"](), allow_unknown_field=True).item
    return [ClassItem(item.id, item.name, item.display_name) for item in items]


def _parse(message: str, data: bytes) -> Any:
    try:
        return _TYPES[message].FromString(data)
    except DecodeError as error:
        raise BadSample("not a tf.train.Example", str(error)) from error
