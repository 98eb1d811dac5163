"""Conversion of cells to numbers, timestamps, categories and ids."""
