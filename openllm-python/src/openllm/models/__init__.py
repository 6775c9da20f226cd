"""The architectures of the fused runner, one file for each."""
