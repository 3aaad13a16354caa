"""CUDASW++'s benchmark."""
