"""Reading and writing elements by index or by mask."""
