"""Describes any model by running its training step on tensors that have no memory."""
