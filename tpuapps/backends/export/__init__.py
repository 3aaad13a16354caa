"""Writing programs as files for other runtimes."""
