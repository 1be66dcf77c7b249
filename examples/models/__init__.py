"""Models in plain flax. They know nothing of the library that accelerates them.

`tuned` and `pytorch` hold the versions that an expert would write, which the benchmark races. To
add a model, give it a line in `steps.FULL_SIZE` and `steps.SMALL`, and its class a line in the
table of each of those two.
"""
