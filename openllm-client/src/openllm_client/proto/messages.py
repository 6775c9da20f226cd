"""A class for each message of `openllm.proto`. `messages.pyi` has their types."""

from google.protobuf.message_factory import GetMessageClass

from openllm_client.proto import SERVICE

DESCRIPTOR = SERVICE.file

globals().update({name: GetMessageClass(message) for name, message in DESCRIPTOR.message_types_by_name.items()})
