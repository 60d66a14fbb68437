"""The message classes of the .proto files here, from descriptors.binpb.

Generated `_pb2` modules would refuse older runtimes, and would share one pool with TensorFlow's.
After a change to a .proto file, run `python scripts/descriptors.py`.
"""

from functools import cache
from importlib.resources import files
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory


@cache
def _pool() -> Any:
    pool = descriptor_pool.DescriptorPool()
    serialized = (files(__name__) / "descriptors.binpb").read_bytes()
    for file in descriptor_pb2.FileDescriptorSet.FromString(serialized).file:
        pool.Add(file)
    return pool


def message_class(full_name: str) -> Any:
    return message_factory.GetMessageClass(_pool().FindMessageTypeByName(full_name))
