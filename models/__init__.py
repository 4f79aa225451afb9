"""Checkpoints, shared layers and one file for each model family."""
