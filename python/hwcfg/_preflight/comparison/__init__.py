"""How nodes differ, judged from their reports alone."""
