"""Runs modules on jaxlib's XLA, which is newer than the virtual slice's engine and has its own collectives.

It does so in a child process that has no torch. Only jaxlib's CPU client is made, so nothing looks for a TPU.
"""

import dataclasses
import os
import pickle
import subprocess
import sys
from types import SimpleNamespace


@dataclasses.dataclass
class Launch:
    text: str
    ids: list[int]
    """The device assignment. The ids need not start at 0."""
    inputs: list[list]
    """For each position in it, a tensor for each parameter."""
    widens_bf16: bool = True
    """XLA's CPU compiler moves bf16 as f32, which changes NaNs. A TPU's has no need to."""


def run(launches):
    """For each launch and each of its positions, the bytes of each result."""
    import torch

    def plain(tensor):
        data = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        return data, str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)

    requests = [
        vars(launch) | {"inputs": [list(map(plain, own)) for own in launch.inputs]} for launch in launches
    ]
    env = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run(
        [sys.executable, __file__], input=pickle.dumps(requests), capture_output=True, env=env, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-4000:]
    return [[list(map(torch.tensor, own)) for own in results] for results in pickle.loads(done.stdout)]


def execute(client, text, ids, inputs, widens_bf16):
    import numpy
    from jaxlib import _jax, xla_client

    class Sharding(_jax.GSPMDSharding):
        """jaxlib leaves these names to jax, which we do without."""

        memory_kind = None

        def _to_xla_hlo_sharding(self, _dimensions):
            return self._hlo_sharding

    numbers = [sorted(ids).index(each) for each in ids]
    devices = [client.devices()[number] for number in numbers]
    options = xla_client.CompileOptions()
    options.num_replicas, options.num_partitions = 1, len(ids)
    build = options.executable_build_options
    # As torch-tpu compiles.
    build.use_spmd_partitioning = build.use_shardy_partitioner = True
    build.device_assignment = xla_client.DeviceAssignment.create(numpy.array([numbers]))
    build.debug_options.xla_backend_optimization_level = 0
    if not widens_bf16:
        build.debug_options.xla_disable_hlo_passes = "float-normalization-bf16"
    executable = client.compile_and_load(text, xla_client.DeviceList(tuple(devices)), options)

    arguments = []
    for parameter in zip(*inputs, strict=True):
        arrays = [data.view(dtype).reshape(shape) for data, dtype, shape in parameter]
        # To jaxlib the devices' tensors are the parts of one, along its first dimension.
        first, *rest = arrays[0].shape
        whole = SimpleNamespace(shape=(first * len(ids), *rest), dtype=arrays[0].dtype, weak_type=False)
        sharding = Sharding(tuple(devices), xla_client.HloSharding.iota_tile([len(ids)] + [1] * len(rest)))
        arguments.append(_jax.batched_device_put(whole, sharding, arrays, devices, enable_x64=True))
    results = executable.execute_sharded(arguments).disassemble_into_single_device_arrays()
    fetched = [
        [shard._single_device_array_to_np_array_did_copy()[0] for shard in result] for result in results
    ]
    return [[shard.reshape(-1).view("uint8").copy() for shard in own] for own in zip(*fetched, strict=True)]


def main():
    import ml_dtypes  # noqa: F401  It gives numpy the names of the narrow floats.
    from jaxlib import xla_client

    requests = pickle.load(sys.stdin.buffer)
    client = xla_client.make_cpu_client(num_devices=max(len(request["ids"]) for request in requests))
    pickle.dump([execute(client, **request) for request in requests], sys.stdout.buffer)


if __name__ == "__main__":
    main()
