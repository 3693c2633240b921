"""Runs PyTorch's own catalogues on `tpu` and on the CPU. `python -m sweep --help` says how to run a part."""
