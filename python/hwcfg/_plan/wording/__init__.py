"""A plan in words: its reasons and its page."""
