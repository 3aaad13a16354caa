"""The primitives, devices and compiler of TensorFlow."""
