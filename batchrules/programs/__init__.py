"""Running whole programs under vmap as the loop runs them."""
