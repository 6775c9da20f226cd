"""The default backend: our own engine, on the fused, paged or plain runner."""
