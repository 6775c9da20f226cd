"""The `flax` and `tf` backends: keras-hub on JAX and on TensorFlow."""
