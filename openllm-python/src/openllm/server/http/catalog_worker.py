"""The worker process of `openllm serve`. Its arguments are those of `worker.py`."""

import sys

from openllm.server.catalog.opening import open_catalog
from openllm.server.catalog.settings import ServeSettings
from openllm.server.http.worker import run_worker

if __name__ == "__main__":
    sys.exit(run_worker(ServeSettings, lambda supervisor: open_catalog(supervisor.settings)))
