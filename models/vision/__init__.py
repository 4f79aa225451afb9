"""Turns images into rows that a decoder reads in place of its placeholders' embeddings. Imports go down this list.

vision.py        `Vision`: what a job knows of a model's images before any weight is read
siglip.py, qwen.py, gemma4.py    the three kinds of vision transformer
tower.py         packs tiles into steps, and runs a vision transformer on them
blocks.py, patches.py            the layers that they share, and the patches' order and positions
mrope.py         how the decoder rotates by three coordinates
cutters.py       resizes an image and cuts it into tiles, as transformers' image processors do
tile.py
"""
