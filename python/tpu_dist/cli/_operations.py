"""The operations that `tpu-dist bench` can time."""

OPERATIONS = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast"]
COALESCED = "all_reduce_x32"
