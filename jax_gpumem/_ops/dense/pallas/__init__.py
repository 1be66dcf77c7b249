"""The dense product on Mosaic GPU, with its epilogues."""
