"""Gradients and batching: a traced graph goes through the framework's own transformations."""
