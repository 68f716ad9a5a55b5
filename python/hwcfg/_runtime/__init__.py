"""Settings for a training script: its device, its batch, its cores and its plan."""
