"""What `--bench` measures. Whatever starts CUDA runs in a child with a deadline."""
