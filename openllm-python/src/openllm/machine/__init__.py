"""The cores, memory and GPUs that this process may use, and each worker's share of them."""
