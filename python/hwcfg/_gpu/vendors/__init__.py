"""One module for each GPU vendor. Each subclasses `Vendor` from interface.py."""
