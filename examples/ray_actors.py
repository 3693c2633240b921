"""Sums a tensor over two slices, with one Ray actor for each device.

python examples/ray_actors.py --virtual
"""

import argparse

from tpu_dist.ray import SliceGroup  # First, because it says what to install.

# isort: split
import ray


def add_ranks() -> float:
    import torch
    import torch.distributed as dist

    total = torch.tensor([dist.get_rank() + 1.0]).to("tpu")
    dist.all_reduce(total)
    return total.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--topology", default="v5e:2x2")
    parser.add_argument("--slices", type=int, default=2)
    parser.add_argument("--virtual", action="store_true")
    args = parser.parse_args()

    ray.init()
    with SliceGroup(args.topology, args.slices, virtual=args.virtual) as group:
        print("sums:", group.run(add_ranks))
    ray.shutdown()


if __name__ == "__main__":
    main()
