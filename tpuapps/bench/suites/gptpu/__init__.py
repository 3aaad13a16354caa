"""GPTPU's seven applications."""
