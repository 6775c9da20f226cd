"""Reading GGUF files, without llama.cpp. What their keys and tensors mean for a model is in `models/gguf/`."""
