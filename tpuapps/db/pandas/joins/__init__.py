"""The step of a merge that finds which rows go together."""
