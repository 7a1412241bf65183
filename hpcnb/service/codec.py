"""Requests and replies as bytes, for a transport between two processes of the same user.

Plain fields are MessagePack. Frames, arrays, users' functions and errors are pickled, so bytes
from anyone else must never be decoded.
"""

import pickle
from typing import Any

import cloudpickle
import msgspec

from hpcnb.errors import Error
from hpcnb.service import handlers
from hpcnb.service.requests import Request

_PICKLE_EXTENSION = 1


def _pickle_object(value: object) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(_PICKLE_EXTENSION, cloudpickle.dumps(value))


def _unpickle_object(_extension: int, data: memoryview) -> Any:
    return pickle.loads(data)


def _encode_message(message: object) -> bytes:
    return msgspec.msgpack.encode((type(message), message), enc_hook=_pickle_object)


def _decode_message(data: bytes) -> Any:
    message_type, body = msgspec.msgpack.decode(
        data, type=tuple[Any, msgspec.Raw], ext_hook=_unpickle_object
    )
    return msgspec.msgpack.decode(body, type=message_type, ext_hook=_unpickle_object)


def encode_request(request: Request[Any]) -> bytes:
    return _encode_message(request)


def handle_encoded_request(data: bytes) -> bytes:
    try:
        return _encode_message(handlers.handle_request(_decode_message(data)))
    except (Error, OSError) as error:
        return _encode_message(error)


def decode_reply(data: bytes) -> Any:
    """Return the reply, or raise the error that the handler raised."""
    if isinstance(reply := _decode_message(data), Exception):
        raise reply
    return reply
