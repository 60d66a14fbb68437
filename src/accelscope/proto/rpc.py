"""One gRPC call, awaited.

Not grpc.aio, whose one poller for the process would be shared with the user's own loop.
"""

import asyncio
from contextlib import suppress
from typing import Any

import grpc


def open_channel(target: str, max_reply_bytes: int) -> grpc.Channel:
    options = (
        ("grpc.enable_http_proxy", 0),
        ("grpc.service_config_disable_resolution", 1),
        ("grpc.max_receive_message_length", max_reply_bytes),
        ("grpc.use_local_subchannel_pool", 1),
    )
    return grpc.insecure_channel(target, options)


async def finished_call(
    channel: grpc.Channel, method: str, request: bytes, deadline_seconds: float
) -> Any:
    """The call once it has ended, with its `code()`, `details()` and `result()`."""
    loop, ended = asyncio.get_running_loop(), asyncio.Event()

    def wake(_: object) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(ended.set)

    unary: Any = channel.unary_unary(method)
    call = unary.future(request, deadline_seconds)
    call.add_done_callback(wake)
    await ended.wait()
    return call
