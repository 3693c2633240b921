"""Each patch, why it is there, and when it is applied."""

import dataclasses

AT_IMPORT = "import torch, with a TPU or a virtual slice"
VIRTUAL = "import torch, on a virtual slice"
FIRST_GROUP = "our first group"
FIRST_TPU_GROUP = "our first group, with a tpu device"
TITAN = "tpu_dist.titan.adapt"
TITAN_ATTENTION = "tpu_dist.titan.adapt, use_masked_attention"
TITAN_COMMAND = "python -m tpu_dist.titan"
RAY_TRAIN = "the start of a TpuDistConfig worker"

_TORCH = "torch 2.15, 2.16"
_CORE = "torch-tpu 0.2.0"
_TITAN = "torchtitan 0.4.0"
_ACCELERATE = "accelerate 1.16"
_LOCAL_RANK = "LOCAL_RANK must mean this process's device"
_HOLDS_GIL = "Transfers need the GIL, and torch would hold it while it waits for the device"
_LIGHTNING_CONNECTORS = (
    "lightning_fabric.connector",
    "lightning.fabric.connector",
    "lightning.pytorch.trainer.connectors.accelerator_connector",
    "pytorch_lightning.trainer.connectors.accelerator_connector",
)


@dataclasses.dataclass(frozen=True)
class Patch:
    target: str
    reason: str
    versions: str
    when: str
    function: str
    """`module:name` within this package. It may return why the patch is not needed."""
    module: str | None = None
    """The module whose import makes it due."""
    args: tuple[str, ...] = ()


def _at_import_of(module: str, target: str, reason: str, versions: str, function: str, *args: str) -> Patch:
    return Patch(target, reason, versions, f"import {module}", function, module, args)


TABLE = (
    Patch(
        "the backend name tpu_dist",
        "Our group takes it from torch-tpu's, which stays as backend tpu",
        _CORE,
        AT_IMPORT,
        "_backend:register",
    ),
    Patch(
        "register_torchcomms_tpu",
        "It would give the name back to torch-tpu's group",
        _CORE,
        AT_IMPORT,
        "_patches.cores_helpers:keep_the_name",
    ),
    Patch(
        "c10d._new_process_group_helper",
        "With no backend named, torch would set ours up for tpu tensors but not for CPU ones",
        _TORCH,
        AT_IMPORT,
        "_patches.groups:become_default",
    ),
    Patch(
        "aten::record_stream",
        "FSDP1 calls it, and torch-tpu has no kernel",
        _CORE,
        AT_IMPORT,
        "_patches.storages:allow_record_stream",
    ),
    Patch(
        "aten::_has_compatible_shallow_copy_type",
        "A moved model would get new parameters: an earlier optimizer would miss them, and FSDP would fail",
        _CORE,
        AT_IMPORT,
        "_patches.storages:keep_parameters_when_moved",
    ),
    Patch(
        "the operators of SyncBatchNorm",
        "torch-tpu has no kernels",
        _CORE,
        AT_IMPORT,
        "_patches.sync_batch_norm:supply",
    ),
    Patch(
        "the operators of GradScaler",
        "torch-tpu has no kernels",
        _CORE,
        AT_IMPORT,
        "_patches.mixed_precision:supply_gradient_scaling",
    ),
    Patch(
        "aten::addmm with out_dtype",
        "torch-tpu writes an invalid module",
        _CORE,
        AT_IMPORT,
        "_patches.mixed_precision:mend_mixed_addmm",
    ),
    Patch(
        "aten::exponential_",
        "torch-tpu draws zeros, which make a sampler pick a token at random",
        _CORE,
        AT_IMPORT,
        "_patches.distributions:mend_exponential",
    ),
    Patch(
        "aten::native_batch_norm",
        "It never updates the running statistics, and loses the variance of values that are far from 0",
        _CORE,
        AT_IMPORT,
        "_patches.normalization:keep_running_statistics",
    ),
    Patch(
        "aten::native_layer_norm",
        "It loses the variance of values that are far from 0",
        _CORE,
        AT_IMPORT,
        "_patches.normalization:center_layer_norm",
    ),
    Patch(
        "aten::avg_pool1d, aten::embedding_backward",
        "They have no derivative, so earlier layers would get no gradient",
        _CORE,
        AT_IMPORT,
        "_patches.gradients:restore_derivatives",
    ),
    Patch(
        "aten::lstm, aten::gru",
        "Under torch.compile they have no derivative",
        _CORE,
        AT_IMPORT,
        "_patches.gradients:restore_recurrent_derivatives",
    ),
    Patch(
        "aten::grid_sampler_2d_backward, 3d",
        "A grid's gradient is zero unless the image needs one, and has the wrong sign in a reflection",
        _CORE,
        AT_IMPORT,
        "_patches.gradients:mend_grids",
    ),
    Patch(
        "aten::sum",
        "It adds up in bf16, and stops growing",
        _CORE,
        AT_IMPORT,
        "_patches.arithmetic:sum_widely",
    ),
    Patch(
        "aten::convolution_backward",
        "A bias's gradient is added up in bf16, and stops growing",
        _CORE,
        AT_IMPORT,
        "_patches.gradients:sum_biases_widely",
    ),
    Patch(
        "average pooling, and the gradient of upsampling",
        "A window is added up in bf16",
        _CORE,
        AT_IMPORT,
        "_patches.arithmetic:add_windows_widely",
    ),
    Patch(
        "aten::_pdist_backward",
        "A lone point's gradient is left unwritten",
        _CORE,
        AT_IMPORT,
        "_patches.gradients:mend_lone_distances",
    ),
    Patch(
        "aten::elu",
        "CELU's positive values are divided by alpha",
        _CORE,
        AT_IMPORT,
        "_patches.arithmetic:mend_elu",
    ),
    Patch(
        "aten::max, min, amax, amin, aminmax",
        "The maximum of a row of -inf is finite",
        _CORE,
        AT_IMPORT,
        "_patches.arithmetic:mend_extremes",
    ),
    Patch(
        "the gradient of replication_pad",
        "With negative padding torch-tpu would abort",
        _CORE,
        AT_IMPORT,
        "_patches.gradients:mend_cropping_pads",
    ),
    Patch(
        "aten::_index_put_impl_",
        "The gradient of x[i, :, j] has its dimensions in another order",
        _CORE,
        AT_IMPORT,
        "_patches.indexing:mend_separated_indices",
    ),
    Patch(
        "aten::index_reduce",
        "torch-tpu would abort",
        _CORE,
        AT_IMPORT,
        "_patches.indexing:mend_index_reduce",
    ),
    Patch(
        "aten::copy_, aten::_foreach_copy_",
        "They copy .grad and drop lazy signs. With non_blocking they use host memory after they return",
        _CORE,
        AT_IMPORT,
        "_patches.copies:mend_copies",
    ),
    Patch(
        "Tensor.to, cpu, type and the casts to floats",
        "They copy .grad. With non_blocking they use host memory after they return",
        _CORE,
        AT_IMPORT,
        "_patches.copies:mend_conversions",
    ),
    Patch(
        "torch-tpu's cache of scalars",
        "It would keep a device buffer for each rate and bias correction of a run",
        _CORE,
        AT_IMPORT,
        "_patches.scalars:forget_now_and_then",
    ),
    Patch(
        "the random operators, on types of under 32 bits",
        "They draw too few bits, and one call repeats half of the numbers of the last",
        _CORE,
        AT_IMPORT,
        "_patches.distributions:widen_draws",
    ),
    Patch(
        "random operators in a compiled checkpoint",
        "The backward pass would draw other numbers",
        _CORE,
        AT_IMPORT,
        "_patches.generators:replay_in_compiled_checkpoints",
    ),
    Patch(
        "run_dtensor_rng_op",
        "A compiled random operator on a DTensor would abort",
        _CORE,
        AT_IMPORT,
        "_patches.generators:draw_shards_on_the_device",
    ),
    Patch(
        "aten::set_, with a null storage",
        "torch-tpu would abort",
        _CORE,
        AT_IMPORT,
        "_patches.storages:allow_null_storages",
    ),
    _at_import_of(
        "torch_remat._placeholder",
        "torch_remat's placeholders",
        "torch-tpu cannot make a view of a tensor with no data",
        "torch-remat 0.2",
        "_patches.remat:allow_views",
    ),
    Patch(
        "torch.tpu.manual_seed, manual_seed_all, _lazy_init, _initialized",
        "Seeding would open a chip in a DataLoader worker, or before the rank is known. And activation "
        "checkpointing would draw other dropout masks",
        _CORE,
        AT_IMPORT,
        "_patches.generators:seed_at_first_use",
    ),
    Patch(
        "the making of the default group",
        "Without tpurun, torch-tpu must be told its slice, and perhaps its rank",
        _TORCH,
        AT_IMPORT,
        "_core.joining:take_ranks_from_groups",
    ),
    Patch(
        "torch.accelerator's device index",
        _LOCAL_RANK,
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_accelerator",
    ),
    Patch(
        "Tensor.to, a storage's to",
        f"{_LOCAL_RANK}, and a tensor that is there must not be copied",
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_moves",
    ),
    Patch(
        "torch.tpu.set_device, get_rng_state, set_rng_state",
        _LOCAL_RANK,
        _CORE,
        AT_IMPORT,
        "_patches.indices:in_device_module",
    ),
    Patch(
        "a group's device_id",
        f"{_LOCAL_RANK}, and a gloo group must not inherit it",
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_groups",
    ),
    Patch(
        "DDP's device_ids",
        _LOCAL_RANK,
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_ddp",
    ),
    Patch(
        "torch.load's map_location",
        _LOCAL_RANK,
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_loading",
    ),
    _at_import_of(
        "safetensors.torch",
        "safetensors' load_file",
        "It does not know the device, so Accelerate could not resume",
        "safetensors 0.8",
        "_patches.indices:in_safetensors",
    ),
    Patch(
        "FakeTensor's device",
        f"{_LOCAL_RANK}, under torch.compile too",
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_fake_tensors",
    ),
    _at_import_of(
        "torch.distributed.fsdp._init_utils",
        "FSDP1's device_id",
        _LOCAL_RANK,
        _TORCH,
        "_patches.indices:in_fsdp1",
    ),
    Patch(
        "dist.new_subgroups",
        "It would take a host for one rank",
        _TORCH,
        AT_IMPORT,
        "_patches.indices:in_subgroups",
    ),
    _at_import_of(
        "torch.distributed.fsdp._init_utils",
        "FSDP1's hybrid groups",
        "It would take a host for one rank, and shard nothing",
        _TORCH,
        "_patches.indices:in_hybrid_fsdp1",
    ),
    Patch(
        "AOTAutogradCacheDetails",
        "The key of torch.compile's cache must name our kernels, the rank, and the slice if it is virtual",
        _TORCH,
        AT_IMPORT,
        "_patches.compiling:key_compile_cache",
    ),
    Patch(
        "the decomposition of recurrent layers",
        "A compiled RNN, LSTM or GRU would have no dropout",
        "torch 2.15",
        AT_IMPORT,
        "_patches.compiling:keep_dropout_between_layers",
    ),
    Patch(
        "the compiled gradient of rms_norm",
        "With no rows torch-tpu would abort",
        _CORE,
        AT_IMPORT,
        "_patches.compiling:allow_empty_rms_norms",
    ),
    Patch(
        "torch.compile's mode",
        "torch-tpu refuses Inductor's modes, such as reduce-overhead",
        _CORE,
        AT_IMPORT,
        "_patches.compiling:ignore_inductors_modes",
    ),
    Patch(
        "sys.exit",
        "sys.exit(main()) looks it up before our first group, and we must learn its code",
        "CPython 3.11",
        AT_IMPORT,
        "_exit_code:make_exit_objects",
    ),
    Patch(
        "DTensor's handlers",
        "It has no rule for torch-tpu's attention",
        _TORCH,
        AT_IMPORT,
        "_patches.attention:shard",
    ),
    _at_import_of(
        "torch.distributed.tensor.experimental._context_parallel._attention",
        "context_parallel's handlers",
        "Its ring needs a log-sum-exp, which torch-tpu's attention does not return",
        _TORCH,
        "_patches.attention:join_rings",
    ),
    _at_import_of(
        "accelerate.state",
        "accelerate.PartialState._prepare_backend",
        "It knows no backend for the device, and each rank would train alone",
        _ACCELERATE,
        "_patches.accelerate:supply_backend",
    ),
    _at_import_of(
        "accelerate.commands.launch",
        "accelerate launch",
        "It would start one process, whatever --num_processes says",
        _ACCELERATE,
        "_patches.accelerate:launch_on_every_device",
    ),
    *(
        _at_import_of(
            module,
            f"the connector of {module.partition('.trainer')[0].removesuffix('.connector')}",
            "It would train on the CPU",
            "lightning 2.6",
            "_patches.lightning:support",
            module,
        )
        for module in _LIGHTNING_CONNECTORS
    ),
    Patch(
        "dist.Work",
        "Most of its methods do not reach a backend written in Python",
        _TORCH,
        FIRST_GROUP,
        "_compat:forward_work_methods",
    ),
    Patch(
        "Future's then, add_done_callback, wait and done, and collect_all",
        "With NCCL a callback's collectives come where it was added. A wait must cut a region on all ranks",
        _TORCH,
        FIRST_GROUP,
        "_callbacks:take_over_futures",
    ),
    Patch(
        "SystemExit.code, sys.exit",
        "An exit handler cannot see the exit code, and a rank that fails must not wait for unmatched calls",
        "CPython 3.11 and later",
        FIRST_GROUP,
        "_exit_code:watch",
    ),
    Patch(
        "c10d._FR_SELF_RECORDING_BACKENDS",
        "torch's flight recorder would record our calls a second time",
        _TORCH,
        FIRST_GROUP,
        "_patches.groups:record_once",
    ),
    Patch(
        "ProcessGroup.split_group",
        "It crashes on a rank outside the new group",
        "torch 2.15",
        FIRST_GROUP,
        "_patches.groups:mend_split_group",
    ),
    Patch(
        "ProcessGroup.gather_single",
        "It does not reach a backend written in Python",
        "torch 2.15",
        FIRST_GROUP,
        "_patches.groups:mend_gather_single",
    ),
    Patch(
        "c10d._finalize_shrunk_group",
        "It would register our smaller group for CPU tensors only, misnumber its ranks, and need the store",
        _TORCH,
        FIRST_GROUP,
        "_shrink:take_over",
    ),
    Patch(
        "c10d's operators, on conjugate and negative views",
        "torch would hand us a copy of the view, and drop the result",
        _TORCH,
        FIRST_GROUP,
        "_patches.lazy_views:pass_views_on",
    ),
    Patch(
        "aten::view_as_real, on conjugate views",
        "torch-tpu drops the conjugation where other devices refuse, so a collective would send other values",
        _CORE,
        FIRST_TPU_GROUP,
        "_patches.lazy_views:refuse_real_views",
    ),
    Patch(
        "torch.accelerator.synchronize, torch.tpu.synchronize",
        "With NCCL they wait for asynchronous calls too",
        _TORCH,
        FIRST_TPU_GROUP,
        "_work:wait_at_synchronize",
    ),
    Patch(
        "aten::_local_scalar_dense",
        f"{_HOLDS_GIL}, where a tensor is a size, an index or a number",
        _TORCH,
        FIRST_TPU_GROUP,
        "_patches.reads:in_scalars",
    ),
    Patch(
        "a storage's copy_ and _write_file",
        f"{_HOLDS_GIL}, in torch.save and pickle",
        _TORCH,
        FIRST_TPU_GROUP,
        "_patches.reads:in_storages",
    ),
    Patch(
        "Tensor.numpy, torch.asarray",
        _HOLDS_GIL,
        _TORCH,
        FIRST_TPU_GROUP,
        "_patches.reads:in_conversions",
    ),
    Patch(
        "Python's warning filters",
        "torch-tpu reads the .grad of tensors that are not leaves, and torch would warn at every step",
        _CORE,
        FIRST_TPU_GROUP,
        "_patches.gradients:ignore_own_reads_of_grad",
    ),
    Patch(
        "DDP's logger, until its one warning has come",
        "Every rank would warn that it has no timer for this device",
        _TORCH,
        FIRST_TPU_GROUP,
        "_patches.ddp_timer:silence",
    ),
    Patch(
        "enter_spmd_safe_region, exit_spmd_safe_region",
        "They fuse only torch-tpu's own collectives",
        _CORE,
        FIRST_TPU_GROUP,
        "_core.regions:take_over",
    ),
    Patch(
        "_push_eager_mode",
        "A region that TPU_DIST_DUMP prints must not launch meanwhile",
        _CORE,
        FIRST_TPU_GROUP,
        "_core.regions:defer_dumped_regions",
    ),
    Patch(
        "SplitCompiler, is_collective_op",
        "Collectives in a compiled graph must get our checks and launch order",
        _CORE,
        FIRST_TPU_GROUP,
        "_core.graphs:take_over_compiler",
    ),
    Patch(
        "torch.ops.tpu's collectives, _send and _recv",
        "Their kernels take only torch-tpu's own group",
        _CORE,
        FIRST_TPU_GROUP,
        "_core.operators:take_over",
    ),
    Patch(
        "_functional_collectives.permute_tensor",
        "It becomes an all-to-all whose sizes differ between ranks, where a TPU has one collective_permute",
        _TORCH,
        FIRST_TPU_GROUP,
        "_core.exchanges:take_over_permute_tensor",
    ),
    Patch(
        "rank_to_device_id",
        "It knows only torch-tpu's own group, so a Pallas mesh would take ranks for device ids",
        _CORE,
        FIRST_TPU_GROUP,
        "_patches.cores_helpers:share_device_assignment",
    ),
    Patch(
        "device_mesh.topology_aware_mesh",
        "Our planner lays the mesh out",
        _CORE,
        FIRST_TPU_GROUP,
        "_patches.cores_helpers:take_over_meshes",
    ),
    Patch(
        "torch-tpu's exit handler",
        "It must run after we have left the job, which waits for the user's own handlers",
        _CORE,
        FIRST_TPU_GROUP,
        "_patches.cores_helpers:shut_down_last",
    ),
    Patch(
        "torch-tpu's log level",
        "Its start-up lines would come from every rank",
        _CORE,
        VIRTUAL,
        "_core.virtual:silence_core",
    ),
    Patch(
        "torch-tpu's hardware module",
        "It looks for chips on the PCI bus",
        _CORE,
        VIRTUAL,
        "_core.virtual_devices:describe_hardware",
    ),
    Patch(
        "aten::cumsum, aten::cumprod",
        "torch-tpu's kernels are too new for the CPU engine",
        _CORE,
        VIRTUAL,
        "_core.virtual_operations:override_scans",
    ),
    Patch(
        "the kernels that the CPU engine cannot compile",
        "They are computed in another way, or else fail where they are called",
        _CORE,
        VIRTUAL,
        "_core.virtual_operations:supply_refused_operations",
    ),
    Patch(
        "the back ends of scaled_dot_product_attention",
        "All but the plain one are Mosaic kernels",
        _TORCH,
        VIRTUAL,
        "_core.virtual_operations:use_plain_attention",
    ),
    Patch(
        "TorchTitan's device_type and device_module",
        "It calls functions that torch-tpu refuses",
        _TITAN,
        TITAN,
        "titan._adapt:select_tpu",
    ),
    Patch(
        "ParallelismContext.build_mesh, spmd_types' axes",
        "They take a mesh to be in rank order",
        _TITAN,
        TITAN,
        "titan._mesh:install",
    ),
    Patch(
        "TorchTitan's flex and varlen attention",
        "Their kernels need a GPU",
        _TITAN,
        TITAN_ATTENTION,
        "titan._attention:install",
    ),
    Patch(
        "TorchTitan's local_compile",
        "It asks for dynamic shapes, which torch-tpu refuses",
        _TITAN,
        TITAN,
        "titan._compile:install",
    ),
    Patch(
        "AllToAllTokenDispatcher",
        "Its shapes change at every step, and a TPU would compile for each",
        _TITAN,
        TITAN,
        "titan._experts:install",
    ),
    Patch(
        "TrainingEngine.forward_backward, optim_step",
        "A step that is known to be in lockstep needs no votes",
        _TITAN,
        TITAN,
        "titan._lockstep:install",
    ),
    Patch(
        "torchtitan.train.ConfigLoader",
        "The config that it loads must be adapted",
        _TITAN,
        TITAN_COMMAND,
        "titan._adapt:adapt_command_line",
    ),
    Patch(
        "Ray Train's device manager",
        "It picks the CPU for a worker that holds no TPU, as on a virtual slice",
        "ray 2.61",
        RAY_TRAIN,
        "ray.train:_select_device_manager",
    ),
)
