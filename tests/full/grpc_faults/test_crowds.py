import grpc

from tests.support.crowds import NUM_FILES, limit_files, needs_rlimit, silent_crowd
from tests.support.grpc_server import SHORT, GrpcServerProcess, services


@needs_rlimit
def test_silent_connections_leave_the_worker_files_and_are_soon_dropped(tiny):
    with GrpcServerProcess(tiny, threads=1) as server:
        limit_files(server.process)
        assert server.stub.Generate(SHORT, timeout=60).finished
        with silent_crowd(server.address) as crowd:
            assert server.stub.Generate(SHORT, timeout=60).finished
            assert server.workers()[0].num_fds() < NUM_FILES - 64
            for connection in crowd:
                while connection.recv(1000):  # gRPC's own patience is 120 s, and these give up after 60.
                    pass
            channel = server.channel()
            grpc.channel_ready_future(channel).result(timeout=60)
            assert services.OpenLLMStub(channel).Generate(SHORT, timeout=60).finished
