"""`tpurun -m tpu_dist.titan --module M --config C`: TorchTitan's command line, with the config adapted."""

from typing import Any

from torchtitan import train
from torchtitan.config import ConfigLoader

from tpu_dist.titan import adapt


class _AdaptingLoader(ConfigLoader):  # type: ignore[misc]
    def load(self, args: list[str] | None = None) -> Any:
        return adapt(super().load(args))


if __name__ == "__main__":
    train.ConfigLoader = _AdaptingLoader
    train.main()
