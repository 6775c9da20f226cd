"""The models that a server offers: which they are, which of them are in memory, and who waits for one."""
