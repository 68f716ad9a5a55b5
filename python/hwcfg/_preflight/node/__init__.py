"""Gathers what one rank can see. Child processes import from here, so this file imports nothing."""
