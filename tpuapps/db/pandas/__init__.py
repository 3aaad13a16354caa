"""pandas' own merges, group-bys and value counts, with their heavy steps as tensor programs."""
