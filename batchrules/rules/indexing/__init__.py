"""Reading and writing elements by index or by mask, and embeddings."""
