"""The images that rows name. A row never holds pixels, only each image's name and a digest of its content.

pinning.py    gives each row the digests of its images, so that a row changes when they do
naming.py     where in a row the names stand
files.py      the bytes behind a name, and which files and URLs a row may name
stash.py      keeps the images that come within rows, and names them
decoding.py   bytes → RGB pixels, also of a PDF's page

Pillow and pdfium are imported only once there is an image.
"""
