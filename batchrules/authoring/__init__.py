"""All that a file of rules imports."""
