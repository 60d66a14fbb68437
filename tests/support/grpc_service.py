"""A gRPC service of one method, which a test can stall, stop and start again."""

import threading
from concurrent.futures import ThreadPoolExecutor

import grpc


class GrpcService:
    """A subclass gives `_answer(request, context)`, in bytes, and `_bind(server)`."""

    def __init__(self, service, method):
        methods = {method: grpc.unary_unary_rpc_method_handler(self._answer_unless_stalled)}
        self._handler = grpc.method_handlers_generic_handler(service, methods)
        self.answering = threading.Event()
        self.answering.set()

    def start(self):
        self._pool = ThreadPoolExecutor(16)
        self._server = grpc.server(self._pool, [self._handler])
        self._bind(self._server)
        self._server.start()

    def stop(self):
        self.answering.set()
        self._server.stop(0).wait()
        self._pool.shutdown()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *exception):
        self.stop()

    def _answer_unless_stalled(self, request, context):
        self.answering.wait(60)
        return self._answer(request, context)
