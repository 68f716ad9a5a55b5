"""The report's sections, its verdict, and captures."""
