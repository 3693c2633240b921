"""Where the core and autograd disagree."""

import warnings


def ignore_own_reads_of_grad() -> None:
    """The path is that of the core's build, so a program's own read of such a `.grad` still warns."""
    warnings.filterwarnings(
        "ignore", r"The \.grad attribute .* \(Triggered internally at \S*torch_tpu_pypi", UserWarning
    )
