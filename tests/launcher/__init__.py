"""tpurun, tested from outside as a user runs it."""
