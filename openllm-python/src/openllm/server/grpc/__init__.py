"""The gRPC server. `launch.start_grpc` runs it. The service's definition lies in `openllm_client.proto`.

The supervising process imports this package, so this file imports nothing.
"""
