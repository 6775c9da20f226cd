"""The service of a Bento that `openllm build` made. Its settings are in openllm-bento.json, beside this file."""

from pathlib import Path

from openllm.bundle.serving import open_service

service = open_service(Path(__file__).parent)
