"""No way of reading a `tpu` tensor holds up this rank's transfers, which the tensor may depend on."""

import copy
import io
import pickle
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from pool import fresh_world
from test_transfers import large, room
from torch.distributed import checkpoint


def saved(x, **options):
    torch.save(x, file := io.BytesIO(), **options)
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


def checkpointed(x, folder):
    checkpoint.save({"x": x}, checkpoint_id=folder, no_dist=True)
    checkpoint.load(loaded := {"x": torch.empty_like(x, device="cpu")}, checkpoint_id=folder, no_dist=True)
    return loaded["x"]


def ways(folder):
    """Each gives back the one number in `x`."""
    return {
        "torch.save": saved,
        "torch.save, legacy": lambda x: saved(x, _use_new_zipfile_serialization=False),
        "pickle": lambda x: pickle.loads(pickle.dumps(x)),
        "deepcopy": copy.deepcopy,
        "storage.cpu": lambda x: x.untyped_storage().cpu()[0],
        "storage.to": lambda x: x.untyped_storage().to(device="cpu")[0],
        "a storage's byte": lambda x: x.untyped_storage()[0],
        "repr": lambda x: repr(x).split("[")[1].split("]")[0],
        "tolist": lambda x: x.tolist()[0],
        "numpy": lambda x: x.numpy(force=True)[0],
        "asarray": lambda x: torch.asarray(x, device="cpu"),
        "safetensors": lambda x: safetensors.torch.load(safetensors.torch.save({"x": x}))["x"],
        "dcp": lambda x: checkpointed(x, folder),
        "copy_": lambda x: torch.empty(1).copy_(x),
        "_foreach_copy_": lambda x: torch._foreach_copy_([torch.empty(1)], [x])[0],
        "a write through a mask": lambda x: x.new_zeros(2).index_put_([x.repeat(2) > 0], x.repeat(2))[0],
        "a spread": lambda x: torch.normal(x.bfloat16(), x.bfloat16() * 0),
        "odds": lambda x: x * torch.bernoulli(x.bfloat16().sign()),
        "a size": lambda x: len(torch.zeros(x[0])),
        "a number": lambda x: torch.full((1,), x[0]),
        "an index": lambda x: torch.arange(256)[x[0]],
        "a list of indices": lambda x: torch.arange(256)[[x[0]],],
    }


def reads_while_open(what, folder):
    """Rank 0 reads a sum to which rank 1 adds only after a transfer with rank 0, which begins meanwhile."""
    with fresh_world(20) as rank:
        trio = dist.new_group([0, 1, 2])
        reads = ways(folder / str(rank))
        # A ring that meets another rank's launch waits for seconds.
        for step, name in enumerate(["torch.save", "a size"] if what == "a ring" else reads):
            x, own = torch.tensor([rank + step]).to("tpu"), large(rank, step).to("tpu")
            dist.all_reduce(x + 0)
            dist.barrier()
            time.sleep(0.05 * (rank == 1))
            work, wanted = None, large(1 - rank, step)
            if what == "a ring" and rank < 3:
                work = dist.all_reduce(own, group=trio, async_op=True)
                wanted = sum(large(other, step) for other in range(3))
            elif what != "a ring" and rank < 2:
                sends = (what == "a send") == (rank == 0)
                wanted = large(rank, step) if sends else wanted
                work = dist.isend(own, 1 - rank) if sends else dist.irecv(own := room(), 1 - rank)
            if rank == 1:
                work.wait()
            dist.all_reduce(x)
            assert rank or int(reads[name](x)) == 6 + 4 * step, name
            assert work is None or (work.wait() and torch.equal(own.cpu(), wanted)), name


@pytest.mark.parametrize("what", ["a send", "a receive", "a ring"])
def test_reading_a_tensor_does_not_hold_up(ranks, tmp_path, what):
    ranks.run(reads_while_open, what, tmp_path, timeout=120)


def numbers_of_every_type():
    values = [True, -(2**63), 2**63 - 1, 0.1, -0.0, float("inf"), 1 - 2j]
    tensors = [*map(torch.tensor, values), torch.tensor(2**64 - 1, dtype=torch.uint64)]
    tensors += [torch.tensor(0.1, dtype=dtype) for dtype in (torch.bfloat16, torch.float64)]
    assert [repr(each.to("tpu").item()) for each in tensors] == [repr(each.item()) for each in tensors]
    with pytest.raises(RuntimeError, match="2 elements cannot be converted"):
        torch.ones(2).to("tpu").item()
    with pytest.raises(TypeError, match="convert tpu"):
        torch.ones(2).to("tpu").numpy()
    with torch.device("tpu"):
        assert torch.asarray([1.0]).device.type == "tpu"
    assert torch.compile(lambda x: torch.asarray(x) + 1, backend="eager", fullgraph=True)(torch.ones(1)) == 2


def test_reads_give_what_they_give_on_the_cpu(ranks):
    ranks.run(numbers_of_every_type)
