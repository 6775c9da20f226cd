from tests.support.grpc_server import tiny

__all__ = ["tiny"]
