"""The facts that one rank gathers. Child processes import from here, so this file stays empty."""
