"""Rows that are read once: the accumulators behind `Moments`, loaders and the torch layers."""
