"""The layers that families are composed from.

Each comes as a frozen description, made from config.json alone, whose `load` returns the layer that runs.
"""
