"""NDS's workloads, with their input on disk: tiled for tpuapps, row-major for the baseline."""
