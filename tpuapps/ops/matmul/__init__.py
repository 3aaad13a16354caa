"""Matrix products that are exact or accurate on narrow matrix units."""
