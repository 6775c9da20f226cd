"""The gRPC service that the server and the clients share, read from `openllm.proto` in its compiled form.

protoc's own Python module would refuse any protobuf older than the protoc that wrote it. It would also fill the
default pool, and so clash with a module that a user makes of the same file.
"""

from importlib.resources import files

from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorSet
from google.protobuf.descriptor_pool import DescriptorPool

ERROR_CODE_KEY = "openllm-error-code"
ERROR_PARAM_KEY = "openllm-error-param"
"""Keys of a failed call's trailing metadata. The parameter's name is percent-encoded."""

FILE = FileDescriptorSet.FromString(files(__name__).joinpath("openllm.binpb").read_bytes()).file[0]
POOL = DescriptorPool()
POOL.Add(FILE)
SERVICE: ServiceDescriptor = POOL.FindServiceByName("openllm.v1.OpenLLM")
