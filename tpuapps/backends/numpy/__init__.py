"""The reference definition of every primitive, run eagerly."""
