"""Paddle operators."""
