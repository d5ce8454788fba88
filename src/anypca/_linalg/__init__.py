"""Eigensolvers for symmetric positive semidefinite matrices, and Cholesky QR."""
