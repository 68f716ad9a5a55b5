"""What a model's weights, cache and passes take while an engine generates text with it."""
