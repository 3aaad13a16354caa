"""What every solver needs of a grid: boundaries, ghost cells, modes and correlations."""
