"""The subcommands of `tpu-dist`. Each has `add_arguments` and `run`, and none imports torch on loading."""
