"""The search for settings that fit, and for remedies if none do."""
