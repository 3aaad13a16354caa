"""The operations of continuum mechanics, on fields of n tensors."""
