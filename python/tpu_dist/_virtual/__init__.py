"""What a process needs to run on the virtual slice. None of this applies on a TPU.

`libraries` has the core load the plugin, before torch is imported. `startup` then makes the `tpu` device.
"""
