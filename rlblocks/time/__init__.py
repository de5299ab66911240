"""How steps from many streams become rows, and how the steps around a row are read back."""
