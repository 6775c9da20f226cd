from tests.support.crowds import NUM_FILES, is_open, limit_files, needs_rlimit, silent_crowd
from tests.support.server import ServerProcess
from tests.support.wire import KEY


@needs_rlimit
def test_silent_connections_past_the_limit_on_files_keep_nobody_out(tiny):
    with ServerProcess(tiny, api_key=[KEY], threads=1) as server:
        limit_files(server.process)
        with silent_crowd(server.address) as crowd:
            assert server.http.post("/v1/completions", json={"prompt": "a", "max_tokens": 1}).status_code == 200
            # Room was made for the request: it did not wait for the crowd's time to run out.
            assert not is_open(crowd[0]) and is_open(crowd[-1])
            assert server.workers()[0].num_fds() < NUM_FILES
        assert "Traceback" not in server.log()
