"""Message framing, and the subset of the Protocol Buffers encoding for string-only messages.

Importing the protobuf library takes several times as long as the rest of an `hpcnb-task` call.
"""

PROTOCOL_VERSION = "1"
HEADER_BYTES = 4
MAX_HANDSHAKE_BYTES = 1024
MAX_REQUEST_BYTES = 4 << 20

_LENGTH_DELIMITED = 2  # the wire type of a string


def frame_message(message: bytes) -> bytes:
    """Prefix `message` with its length."""
    return len(message).to_bytes(HEADER_BYTES, "big") + message


def encode_strings(*fields: tuple[int, str]) -> bytes:
    """Encode pairs of a field number, which must be below 16, and a string as a message."""
    message = bytearray()
    for field_number, text in fields:
        data = text.encode()
        size = len(data)
        message.append(field_number << 3 | _LENGTH_DELIMITED)
        while size > 0x7F:
            message.append(size & 0x7F | 0x80)
            size >>= 7
        message.append(size)
        message += data
    return bytes(message)


def decode_strings(message: bytes) -> dict[int, str]:
    """Return the strings by field number. Raise `ValueError` if a field has another type."""
    fields = {}
    offset = 0
    while offset < len(message):
        tag = message[offset]
        size, start = _decode_varint(message, offset + 1)
        offset = start + size
        if tag & 0x87 != _LENGTH_DELIMITED or offset > len(message):
            raise ValueError("a field is not a string")
        fields[tag >> 3] = message[start:offset].decode()
    return fields


def _decode_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the varint of up to five bytes at `offset`, and the offset that follows it."""
    value = 0
    for index, byte in enumerate(message[offset : offset + 5]):
        value |= (byte & 0x7F) << 7 * index
        if byte <= 0x7F:
            return value, offset + index + 1
    raise ValueError("a field has no length")
