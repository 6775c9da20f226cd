"""uvicorn's fast HTTP parser, with the one cap that it lacks."""

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from openllm.server.limits import MAX_HEAD_BYTES


class BoundedHttpProtocol(HttpToolsProtocol):
    """Headers are buffered before any key is checked, so without this anyone could fill the memory."""

    _in_head = True
    _num_head_bytes = 0

    def data_received(self, data: bytes) -> None:
        if self._in_head:
            self._num_head_bytes += len(data)
        super().data_received(data)
        if self._num_head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over this server's limit of {MAX_HEAD_BYTES} bytes.")

    def on_headers_complete(self) -> None:
        self._in_head, self._num_head_bytes = False, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head = True
        super().on_message_complete()
