"""The measurements. A section yields the rows of one table; a row's first cell is its name."""
