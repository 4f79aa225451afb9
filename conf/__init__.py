"""Hydra looks for an installed program's config files only in a package."""
