"""The records of a TensorBoard event file. The tensorboard package would bring gRPC and a server along."""

import struct
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from trainvitals_daemon.importers.file import TORN, LogFile

# The fields of tensorflow.Event that scalars, histograms and text use.
_SCHEMA = """
name: "event.proto"
message_type { name: "Event"
  field { name: "wall_time" number: 1 type: TYPE_DOUBLE }
  field { name: "step" number: 2 type: TYPE_INT64 }
  field { name: "file_version" number: 3 type: TYPE_STRING }
  field { name: "summary" number: 5 type_name: "Summary" } }
message_type { name: "Summary"
  field { name: "value" number: 1 type_name: "Value" label: LABEL_REPEATED } }
message_type { name: "Value"
  field { name: "tag" number: 1 type: TYPE_BYTES }
  field { name: "simple_value" number: 2 type: TYPE_FLOAT }
  field { name: "histo" number: 5 type_name: "Histogram" }
  field { name: "tensor" number: 8 type_name: "Tensor" }
  field { name: "metadata" number: 9 type_name: "Metadata" } }
message_type { name: "Metadata" field { name: "plugin_data" number: 1 type_name: "Plugin" } }
message_type { name: "Plugin" field { name: "plugin_name" number: 1 type: TYPE_BYTES } }
message_type { name: "Histogram"
  field { name: "min" number: 1 type: TYPE_DOUBLE }
  field { name: "max" number: 2 type: TYPE_DOUBLE }
  field { name: "num" number: 3 type: TYPE_DOUBLE }
  field { name: "bucket_limit" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "bucket" number: 7 type: TYPE_DOUBLE label: LABEL_REPEATED } }
message_type { name: "Tensor"
  field { name: "dtype" number: 1 type: TYPE_INT32 }
  field { name: "tensor_content" number: 4 type: TYPE_BYTES }
  field { name: "float_val" number: 5 type: TYPE_FLOAT label: LABEL_REPEATED }
  field { name: "double_val" number: 6 type: TYPE_DOUBLE label: LABEL_REPEATED }
  field { name: "string_val" number: 8 type: TYPE_BYTES label: LABEL_REPEATED } }
"""
_FLOAT_TYPES = {1: struct.Struct("<f"), 2: struct.Struct("<d")}
# A record is its length, the length's checksum, the event and the event's checksum.
_HEADER = struct.Struct("<QI")
_CHECKSUM = struct.Struct("<I")


class Scalar(NamedTuple):
    time: float
    step: int
    tag: str
    value: float


def is_event_file(file: LogFile) -> bool:
    return len(file.data) >= _HEADER.size and _HEADER.unpack_from(file.data)[1] == _checksum(file.data[:8])


def scalars_in(file: LogFile) -> Iterator[Scalar]:
    event = _event_class()()
    for offset, record in _records(file):
        try:
            event.ParseFromString(record)
        except DecodeError as error:
            raise file.error("the record is not a TensorBoard event", f"byte {offset:,}") from error
        for item in event.summary.value:
            value = item.simple_value if item.HasField("simple_value") else _only_element(item.tensor)
            if value is not None:
                yield Scalar(event.wall_time, event.step, item.tag.decode(errors="replace"), value)


def event_record(**fields: Any) -> bytes:
    """One event, as it lies in a file."""
    event: bytes = _event_class()(**fields).SerializeToString()
    length = _HEADER.pack(len(event), _checksum(len(event).to_bytes(8, "little")))
    return length + event + _CHECKSUM.pack(_checksum(event))


@cache
def _event_class() -> Any:
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_SCHEMA, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Event"))


def _records(file: LogFile) -> Iterator[tuple[int, bytes]]:
    data, offset = file.data, 0
    while offset + _HEADER.size <= len(data):
        length, checksum = _HEADER.unpack_from(data, offset)
        start = end = offset + _HEADER.size
        if checksum == _checksum(data[offset : offset + 8]):
            record, end = data[start : start + length], start + length + _CHECKSUM.size
            if data[end - _CHECKSUM.size : end] == _CHECKSUM.pack(_checksum(record)):
                yield offset, record
                offset = end
                continue
        # A crash can leave zeros where the file's last blocks were to be.
        if data[end:].strip(b"\0"):
            raise file.error("the record is damaged: its checksum is wrong", f"byte {offset:,}")
        break
    if offset < len(data):
        file.note(TORN, f"byte {offset:,}")


def _checksum(data: bytes) -> int:
    """TFRecord's masked CRC-32C."""
    crc: int = google_crc32c.value(data)
    return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def _only_element(tensor: Any) -> float | None:
    layout = _FLOAT_TYPES.get(tensor.dtype)
    if layout and len(tensor.tensor_content) == layout.size:
        return float(layout.unpack(tensor.tensor_content)[0])
    elements = tensor.float_val or tensor.double_val
    return float(elements[0]) if len(elements) == 1 else None
