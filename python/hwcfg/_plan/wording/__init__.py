"""The verdict, warnings, assumptions and remedies of a plan, and the page that shows them."""
