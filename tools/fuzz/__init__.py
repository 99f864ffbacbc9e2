"""Random programs under random stacks of transforms, judged against loops of plain autograd."""
