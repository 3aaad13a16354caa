"""Heat in a body and in a chip."""
