"""Describes any model by running its training step on tensors that have shapes but no memory.

The idea is that of torch's FakeTensorMode with MemTracker on top. A trace goes like this:

1. building.py makes the model on the meta device, from a config or as a copy of the user's module.
   example.py reads the user's sample, or inputs.py makes one up.
2. meta_model.py replaces the model's parameters and buffers with TraceTensors (tensor.py), which
   claim to be CPU tensors so that autograd and autocast treat them as real.
3. tracer.py runs the forward and backward passes under two of torch's modes. The outer one
   (gpu_kernels.py) swaps in operations that keep the same tensors as CUDA's kernels do. The inner
   one (recorder.py) gets each operator's output shapes from torch's meta kernels, and computes
   nothing. attention.py, adapters.py, liger.py and trl_loss.py imitate FlashAttention, peft,
   bitsandbytes, Liger and TRL, so none of those has to be installed.
4. Python's reference counting frees each storage just when it would free a real one. timeline.py
   records when each was allocated and freed, and reports the possible peaks as Moments.

Two things make it quick. Output shapes are cached by operator and input shapes, and only the first
and last of a run of identical layers are really run (layers.py).

A trace must not disturb its caller. It runs on its own thread (threads.py), with its own random
generators (randomness.py), and in a child process if it would otherwise start CUDA (worker.py).
torch_private.py has every use of torch's private API.

traced_model.py is the entry point. Importing this package does not import torch.
"""

from hwcfg._model.tracing.traced_model import available, trace_model

__all__ = ["available", "trace_model"]
