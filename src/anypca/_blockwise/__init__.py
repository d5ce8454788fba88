"""Passes over blocks of rows: moments, products and transforms, in bounded memory."""
