"""The measurements of `--bench`. Code that starts CUDA runs in a child process with a timeout."""
