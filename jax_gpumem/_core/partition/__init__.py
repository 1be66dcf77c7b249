"""Runs an op on each device's shards, as its `axes` allow."""
