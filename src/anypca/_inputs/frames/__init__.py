"""Data frames and series of any library: their values, their labels, and results of their type."""
