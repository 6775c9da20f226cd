"""From a request's bytes to its message, within the caps on its parts and its text that a JSON body has too."""

from collections.abc import Iterator

from google.protobuf.descriptor import Descriptor, FieldDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from openllm.server.http.body import too_large
from openllm.server.limits import MAX_BODY_BYTES, MAX_JSON_NODES
from openllm_core.exceptions import ValidationError

_VARINT, _SIZED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}
"""By wire type."""
_IMAGE_FIELDS = ("openllm.v1.Part.image", "openllm.v1.Part.image_url")


def parse(data: bytes, kind: Descriptor) -> Message:
    try:
        if len(data) > MAX_JSON_NODES:
            _check_parts(data, kind)
        message: Message = GetMessageClass(kind).FromString(data)
    except (DecodeError, LookupError):
        raise ValidationError(f"The message is not a valid {kind.full_name}.") from None
    return message


def _check_parts(data: bytes, kind: Descriptor) -> None:
    """An empty item takes two bytes on the wire and a hundred in memory, and protobuf's parser has no cap on them."""
    num_parts, size = 0, len(data)
    for count, num_image_bytes in _count_parts(data, 0, len(data), kind):
        num_parts += count
        size -= num_image_bytes
        if num_parts > MAX_JSON_NODES:
            raise ValidationError(f"The message is over this server's limit of {MAX_JSON_NODES} fields and items.")
    if size > MAX_BODY_BYTES:
        raise too_large()


def _count_parts(data: bytes, position: int, end: int, kind: Descriptor) -> Iterator[tuple[int, int]]:
    """Each count comes with the bytes of images among those parts."""
    while position < end:
        yield 1, 0
        tag, position = _varint(data, position)
        if (wire_type := tag & 7) == _VARINT:
            _, position = _varint(data, position)
        elif wire_type != _SIZED:
            position += _FIXED_SIZES[wire_type]
        else:
            size, position = _varint(data, position)
            field = kind.fields_by_number.get(tag >> 3)
            if field is not None and field.message_type is not None:
                yield from _count_parts(data, position, position + size, field.message_type)
            elif field is not None and field.full_name in _IMAGE_FIELDS:
                yield 0, size
            elif field is not None and field.type != FieldDescriptor.TYPE_STRING:
                yield size, 0  # Packed numbers, of a byte or more each.
            position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    """Its value, and the position after it."""
    value = 0
    for shift in range(0, 70, 7):
        byte = data[position]
        value |= (byte & 127) << shift
        position += 1
        if byte < 128:
            return value, position
    raise DecodeError("The varint is too long.")
