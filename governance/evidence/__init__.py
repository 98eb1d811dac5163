"""Content-addressed input files, and arrays derived from them."""
