"""Models in plain flax. They know nothing of the library that accelerates them."""
