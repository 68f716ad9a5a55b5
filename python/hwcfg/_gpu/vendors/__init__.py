"""One module for each GPU vendor, behind the class in interface.py."""
