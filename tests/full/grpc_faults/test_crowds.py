from tests.support.crowds import NUM_FILES, limit_files, needs_rlimit, silent_crowd
from tests.support.grpc_server import SHORT, GrpcServerProcess, services


@needs_rlimit
def test_a_newcomer_gets_in_among_silent_connections_which_are_soon_dropped(tiny):
    with GrpcServerProcess(tiny, threads=1) as server:
        limit_files(server.process)
        with silent_crowd(server.address) as crowd:
            assert services.OpenLLMStub(server.channel()).Generate(SHORT, timeout=60).finished
            assert server.workers()[0].num_fds() < NUM_FILES - 64
            assert [connection.recv(1) for connection in crowd] == [b""] * len(crowd)
