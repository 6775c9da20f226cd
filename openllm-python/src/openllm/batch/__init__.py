"""`openllm batch`: a file of requests or of rows goes in, and a file of answers in the same order comes out."""
