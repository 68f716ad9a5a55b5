"""What a model is: its parameters, and the tensors that its forward and backward passes keep."""
