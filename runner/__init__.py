"""Rows in, results out. No arithmetic on tensors."""
