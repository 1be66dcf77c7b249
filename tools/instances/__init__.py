"""C++ that instantiates each family's templates, since clang-tidy checks only those in full.

Each family has a module here, whose `sources(card)` lists the code for that card.
"""
