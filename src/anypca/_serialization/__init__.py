"""The stored formats and their migrations. Only this package spells the on-disk keys."""
