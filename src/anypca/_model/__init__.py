"""The fitted state, its transforms, and the public `Model` that wraps them."""
