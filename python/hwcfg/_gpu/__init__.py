"""The GPUs: which ones this process has, whether torch can use them, and their health."""
