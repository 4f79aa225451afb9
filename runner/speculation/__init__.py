"""Drafters, the cascade and the controller."""
