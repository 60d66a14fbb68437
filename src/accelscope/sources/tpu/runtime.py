"""Asks libtpu's metric service, which runs only while a workload holds the chips."""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from accelscope.config.values import Address
from accelscope.model import reasons
from accelscope.proto import message_class
from accelscope.sources.tpu.replies import NoReplyError

DEADLINE_SECONDS = 2.0

_METHOD = "/tpu.monitoring.runtime.RuntimeMetricService/GetRuntimeMetric"
_OPTIONS = (
    ("grpc.enable_http_proxy", 0),
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.max_receive_message_length", 1 << 20),
    ("grpc.max_reconnect_backoff_ms", 1000),  # by default a new workload could wait two minutes
    ("grpc.use_local_subchannel_pool", 1),
)
_REASONS = {
    grpc.StatusCode.UNAVAILABLE: reasons.TPU_IDLE,
    grpc.StatusCode.DEADLINE_EXCEEDED: reasons.TPU_NO_ANSWER,
    grpc.StatusCode.NOT_FOUND: reasons.TPU_LACKS_METRIC,
    grpc.StatusCode.INVALID_ARGUMENT: reasons.TPU_LACKS_METRIC,
    grpc.StatusCode.UNIMPLEMENTED: reasons.TPU_LACKS_METRIC,
}


class GrpcRuntime:
    """Not grpc.aio, whose one poller for the process would be shared with the user's own loop."""

    def __init__(self, address: Address) -> None:
        self._target = str(address._replace(host=address.host or "127.0.0.1"))
        self._channel: grpc.Channel | None = None
        self._request = message_class("tpu.monitoring.runtime.MetricRequest")
        self._response = message_class("tpu.monitoring.runtime.MetricResponse")

    async def ask(self, name: str) -> Sequence[Any]:
        if self._channel is None:
            self._channel = grpc.insecure_channel(self._target, _OPTIONS)
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(ended.set)

        method: Any = self._channel.unary_unary(_METHOD)
        call = method.future(self._request(metric_name=name).SerializeToString(), DEADLINE_SECONDS)
        call.add_done_callback(wake)
        await ended.wait()
        if (code := call.code()) != grpc.StatusCode.OK:
            raise NoReplyError(_REASONS.get(code, reasons.TPU_GARBAGE))
        try:
            metric = self._response.FromString(call.result()).metric
        except DecodeError:
            raise NoReplyError(reasons.TPU_GARBAGE) from None
        if metric.metrics and metric.name not in (name, ""):
            raise NoReplyError(reasons.TPU_GARBAGE)
        return tuple(metric.metrics)

    def close(self) -> None:
        channel, self._channel = self._channel, None
        if channel is not None:
            channel.close()
