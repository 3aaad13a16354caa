"""The primitives, devices and compiler of JAX."""
