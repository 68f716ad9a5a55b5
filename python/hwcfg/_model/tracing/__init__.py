"""Describes any model by running its training step on tensors that have no memory.

Importing this package does not import torch.
"""

from hwcfg._model.tracing.traced_model import available, trace_model

__all__ = ["available", "trace_model"]
