"""The general engine: repeating an update rule on a grid."""
