from tests.support.crowds import check_room_is_made, limit_files, needs_rlimit
from tests.support.server import ServerProcess
from tests.support.wire import KEY


@needs_rlimit
def test_silent_connections_past_the_limit_on_files_keep_nobody_out(tiny):
    with ServerProcess(tiny, api_key=[KEY], threads=1) as server:
        limit_files(server.process)
        check_room_is_made(server.address)
        assert "Traceback" not in server.log()
