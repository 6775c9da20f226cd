"""`openllm show`: how a model would run on this machine, told before its weights are downloaded."""
