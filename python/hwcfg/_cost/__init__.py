"""The peak of a training step, from any model's description and the settings."""
