"""Small values from every rank. They travel as JSON: torch's object collectives would unpickle them."""

import json
from typing import Any

import torch
import torch.distributed as dist

from tpu_dist import _compat


def all_gather_json(value: Any, limit: int) -> list[Any]:
    """Each rank's value, in the default group. `limit` is the most bytes of one, and the same on all."""
    text, device = json.dumps(value).encode(), _compat.metadata_device()
    if len(text) > limit:
        raise ValueError(f"{value!r} is too long to tell the other ranks: the limit is {limit} bytes of JSON")
    own = torch.frombuffer(bytearray(text.ljust(limit)), dtype=torch.uint8).to(device)
    gathered = own.new_empty(limit * dist.get_world_size())
    dist.all_gather_single(gathered, own)
    return [json.loads(row.tobytes()) for row in gathered.cpu().numpy().reshape(-1, limit)]
