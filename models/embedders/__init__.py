"""Embedding models, cross-encoders and classifiers, which turn a text into a vector, a score or a label."""
