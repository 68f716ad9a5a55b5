"""Pages and plots. Only these modules use Rich and matplotlib."""
