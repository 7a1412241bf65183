"""The one path from the public functions to the service."""

from hpcnb.service import handlers
from hpcnb.service.requests import Request


def send_request[ReplyType](request: Request[ReplyType]) -> ReplyType:
    """The service runs in this process, so nothing needs to be encoded."""
    return handlers.handle_request(request)
