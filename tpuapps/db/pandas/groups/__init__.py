"""The steps of a group-by: from pandas' keys and blocks, through arrays of codes, and back."""
