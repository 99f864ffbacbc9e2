"""What cuts across ops: autocast, empty batches, agreeing branches, shared tangents."""
