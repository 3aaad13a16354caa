"""Numbers that the tensor programs and the native kernels must agree on."""

# A step of an alignment: both sequences advance, only the target does, or only the query does.
STOP, PAIR, DELETE, INSERT = range(4)

# The prefilter scores ungapped windows of the query, `STRIDE` letters apart, against every target position,
# and keeps the best score in each block of positions. Its table's entries lie in a range of 16.
STRIDE = 16
WINDOW = 2 * STRIDE
BLOCK = 32
LOWEST_WINDOW_ENTRY, HIGHEST_WINDOW_ENTRY = -4, 11

# Round a seed, the best ungapped alignment is sought in so many letters, of which `LEAD` precede its start.
SEED_WINDOW, LEAD = 48, 22
