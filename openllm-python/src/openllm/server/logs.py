"""The server's log, on standard error."""

import logging

from openllm.log_names import logged_model


def configure_logging(*, debug: bool) -> None:
    logger = logging.getLogger("openllm")
    logger.setLevel(logging.DEBUG if debug else logging.INFO)
    if not logger.handlers:
        handler = logging.StreamHandler()
        handler.addFilter(_add_model)
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(model)s%(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False


def _add_model(record: logging.LogRecord) -> bool:
    record.model = f"[{name}] " if (name := logged_model()) else ""
    return True
