"""What ezpz_nb can do only through private names of torch, and whether the installed torch has them.

A name that is missing turns off the one ability that lists it.
"""

from __future__ import annotations

import functools
import operator
import re
from dataclasses import dataclass
from pathlib import Path

from ezpz_nb.protocol.errors import EzpzError

Version = tuple[int, int]


@dataclass(frozen=True)
class PrivateNames:
    """`home` is an object under `torch`, or a pattern of its source files.

    The source is read for what only an instance has, and for modules that take a second to import.
    """

    home: str
    names: str
    since: Version = (0, 0)
    before: Version = (99, 0)

    def missing(self) -> list[str]:
        import torch

        if not self.since <= torch_version() < self.before:
            return []
        if self.home.endswith(".py"):
            source = b"".join(file.read_bytes() for file in Path(torch.__file__).parent.glob(self.home))
            return [name for name in self.names.split() if not re.search(rf"\b{name}\b".encode(), source)]
        try:
            home = operator.attrgetter(self.home)(torch)
        except AttributeError:
            return self.names.split()
        return [name for name in self.names.split() if not hasattr(home, name)]


class Ability:
    def __init__(self, loss: str, *needs: PrivateNames) -> None:
        self.loss = loss
        self.needs = needs

    @functools.cached_property
    def problem(self) -> str:
        """The line that says why this ability is off; empty if it is on."""
        missing = [name for names in self.needs for name in names.missing()]
        return f"{torch_name()} lacks {', '.join(missing)}, so {self.loss}." if missing else ""

    @property
    def on(self) -> bool:
        return not self.problem

    def require(self) -> None:
        if self.problem:
            raise EzpzError(self.problem)


def torch_version() -> Version:
    import torch

    major, minor = re.findall(r"[0-9]+", torch.__version__)[:2]
    return int(major), int(minor)


def torch_name() -> str:
    import torch

    return f"torch {torch.__version__}"


def problems() -> list[str]:
    return [ability.problem for ability in ALL if ability.problem]


_C10D = "distributed.distributed_c10d"
_DDP = "nn.parallel.DistributedDataParallel"
_DDP_SOURCE = "nn/parallel/distributed.py"
_FSDP_SOURCE = "distributed/fsdp/_fully_shard/*.py"

ADOPT_GROUP = Ability(
    "a process group that setup_torch did not make cannot be used: call it in place of init_process_group",
    PrivateNames(_C10D, "_get_default_store"),
)
RECOVER = Ability(
    "recovery is off, as with --no-recovery",
    PrivateNames(_C10D, "_world _new_process_group_helper"),
    PrivateNames(f"{_C10D}._world", "pg_names pg_group_ranks pg_coalesce_state group_count"),
    PrivateNames("distributed.ProcessGroup", "_device_types _get_backend _get_sequence_number_for_group"),
)
REBUILD = Ability(
    "collectives are lost once a fault has left a rank waiting; variables are intact",
    PrivateNames("distributed.ProcessGroup", "_register_backend"),
    PrivateNames("distributed.ProcessGroup", "_set_sequence_number_for_group", before=(2, 2)),
    PrivateNames("distributed.ProcessGroup", "_set_group_name", since=(2, 2)),
    PrivateNames("distributed.ProcessGroup", "_set_group_desc", since=(2, 4)),
    PrivateNames("distributed/distributed_c10d.py", "_timeout"),
)
SHARE_DEVICE = Ability(
    "an idle rank on the CPU uses a little more of it",
    PrivateNames("distributed.ProcessGroupGloo", "_Options"),
    PrivateNames("distributed.ProcessGroupGloo._Options", "_devices"),
)
CHECK_COLLECTIVES = Ability(
    "--check-collectives is refused",
    PrivateNames("_C._distributed_c10d", "_ProcessGroupWrapper"),
    PrivateNames("distributed/distributed_c10d.py", "wrapped_pg"),
)
RESET_DDP = Ability(
    "a DDP model must be wrapped again after a fault in training",
    PrivateNames("distributed.Reducer", "_check_reducer_finalized _push_all_rebuilt_params _rebuild_buckets"),
    PrivateNames(_DDP_SOURCE, "_has_rebuilt_buckets"),
    PrivateNames(_DDP, "_update_process_group", since=(2, 2)),
    PrivateNames(_DDP_SOURCE, "_static_graph_delay_allreduce_enqueued"),
    PrivateNames(_DDP, "_ddp_init_helper", before=(2, 2)),
)
RESET_FSDP = Ability(
    "an FSDP2 model must be sharded again after a fault in training",
    PrivateNames("distributed/_composable_state.py", "_module_state_mapping"),
    PrivateNames(
        _FSDP_SOURCE,
        "_get_fsdp_state _is_root _state_ctx _unsharded_param fsdp_params iter_forward_root "
        "post_backward_final_callback_queued",
        since=(2, 6),
    ),
    PrivateNames(_FSDP_SOURCE, "_fsdp_param_group", since=(2, 6), before=(2, 12)),
    PrivateNames(_FSDP_SOURCE, "_fsdp_param_groups", since=(2, 12)),
    PrivateNames(
        _FSDP_SOURCE,
        "_comm_ctx _device_handle _training_state _modules_to_run_forward _post_forward_indices "
        "_reshard_after_forward_event _all_gather_result _all_reduce_state _partial_reduce_output "
        "_post_reduce_event all_states post_forward_order all_gather_state",
        since=(2, 6),
        before=(2, 13),
    ),
    PrivateNames(_FSDP_SOURCE, "reset_iter_state", since=(2, 13)),
)
UNSHARD = Ability(
    "an FSDP2 model can neither generate nor be used with unsharded() or predict()",
    PrivateNames(
        _FSDP_SOURCE,
        "_lazy_init _to_sharded _to_sharded_post_forward _sharded_post_forward_param _is_fsdp_managed_module",
        since=(2, 6),
    ),
)
RESET_FSDP1 = Ability(
    "a FullyShardedDataParallel model must be wrapped again after a fault in training",
    PrivateNames(
        "distributed/fsdp/*.py",
        "_handle _exec_order_data _post_backward_callback_queued "
        "_post_backward_hook_state _post_backward_called _saved_grad_shard _ran_pre_backward_hook "
        "_needs_pre_backward_unshard _prefetched _post_forward_index",
    ),
)
RESET_PIPELINE = Ability(
    "a pipeline schedule must be made again after a fault in training",
    PrivateNames(
        "distributed/pipelining/*.py", "_PipelineStageBase _PipelineSchedule _internal_losses", since=(2, 4)
    ),
)
RESET_SCALER = Ability(
    "a gradient scaler must be made again after a fault in training",
    PrivateNames("cuda/amp/grad_scaler.py", "_per_optimizer_states", before=(2, 3)),
    PrivateNames("amp/grad_scaler.py", "_per_optimizer_states", since=(2, 3)),
)
SEE_CHANGES = Ability(
    "gradients that a failed cell added to earlier ones are not dropped: call zero_grad() after a fault",
    PrivateNames("Tensor", "_version"),
)
RESET_LOADERS = Ability(
    "a DataLoader must be made again after Stop",
    PrivateNames("utils.data.dataloader", "_BaseDataLoaderIter"),
    PrivateNames("utils/data/dataloader.py", "_iterator _reset _next_data _shutdown_workers"),
)
TRACK_LOOPS = Ability(
    "a loop that calls a model in each of its own iterations may be taken for a good place to go on from",
    PrivateNames("autograd", "_get_sequence_nr"),
    PrivateNames("_C", "_DisableTorchDispatch"),
    PrivateNames("_utils", "is_compiling", before=(2, 3)),
)
RESUME_LOADERS = Ability(
    "a half-done pass over a DataLoader cannot be saved",
    PrivateNames("utils.data.DataLoader", "_get_iterator _index_sampler"),
    PrivateNames("utils/data/dataloader.py", "_num_yielded _process_data"),
    PrivateNames("utils.data.dataloader", "_MultiProcessingDataLoaderIter _SingleProcessDataLoaderIter"),
)
SAVE_HOOKS = Ability(
    "snapshots leave out the hooks on tensors: register them again after a restore",
    PrivateNames("Tensor", "_backward_hooks _post_accumulate_grad_hooks"),
)
ORDER_DDP = Ability(
    "a restored DDP model may differ in its last bits, and needs its communication hook registered again",
    PrivateNames(_DDP, "_build_params_for_reducer _get_ddp_logging_data"),
    PrivateNames("distributed.Reducer", "_remove_autograd_hooks"),
    PrivateNames(_DDP_SOURCE, "_comm_hooks", since=(2, 3)),
)
READ_FSDP1 = Ability(
    "a FullyShardedDataParallel model is read as flat shares, and cannot be pulled",
    PrivateNames(
        "distributed/fsdp/*.py",
        "_fsdp_wrapped_module _local_shard _param_infos _params _shapes "
        "_shard_param_infos _shared_param_infos _fsdp_flattened",
    ),
)
SAVE_COMPILED = Ability(
    "a model on which compile() was called must be compiled again after a restore",
    PrivateNames("nn.Module", "_compiled_call_impl"),
)
SAVE_PARAMETRIZED = Ability(
    "a module with a parametrization cannot be saved, pushed or pulled: use its state_dict()",
    PrivateNames("nn.utils.parametrize", "_inject_new_class _inject_property"),
)
SAVE_SCRIPTED = Ability(
    "a scripted or traced module or function cannot be saved, pushed or pulled: use torch.jit.save",
    PrivateNames("jit/_script.py", "_c _concrete_type _initializing"),
    PrivateNames("_C", "_create_function_from_graph _jit_pass_inline _jit_script_compile _parse_source_def"),
    PrivateNames("jit", "_serialization"),
)
SHARE_STORAGE = Ability(
    "push and pull make an extra copy of tensors, and views no longer share memory",
    PrivateNames("storage.py", "_untyped_storage _internal"),
    PrivateNames("UntypedStorage", "_cdata"),
)
UNWRAP = Ability(
    "a compiled, checkpointed or FSDP2 model cannot be pulled whole: pull its state_dict()",
    PrivateNames("_dynamo/eval_frame.py", "_orig_mod"),
    PrivateNames("distributed/_composable/contract.py", "__composable_api_state_key"),
    PrivateNames("distributed/algorithms/_checkpoint/*.py", "_checkpoint_wrapped_module"),
)
PROFILE_OPERATORS = Ability(
    "operators cannot be profiled: profile Python instead",
    PrivateNames("autograd", "_disable_profiler _profiler_enabled _enable_record_function"),
    PrivateNames("autograd.profiler", "_run_on_profiler_stop"),
    PrivateNames("autograd/profiler.py", "kineto_results"),
    PrivateNames("_C", "_current_graph_task_id"),
)
WATCH_OPERATORS = Ability(
    "--find-nan, --profile memory, %ezpz_inspect and pulling an expression are refused",
    PrivateNames("utils", "_python_dispatch"),
    PrivateNames("utils/_python*.py", "_push_mode _pop_mode"),
    PrivateNames("ops.aten.add.Tensor", "_schema"),
    PrivateNames("_C", "_current_autograd_node"),
    PrivateNames("autograd", "_get_sequence_nr"),
    PrivateNames("_C._FunctionBase", "_sequence_nr"),
)
PROFILE_MEMORY = Ability(
    "--profile memory is refused",
    PrivateNames("_C", "_current_graph_task_id"),
)
READ_GRAPHS = Ability(
    "what an autograd graph holds is not counted",
    PrivateNames("_C", "_autograd"),
    PrivateNames("_C._FunctionBase", "_raw_saved_tensors"),
    PrivateNames("Tensor", "_base _indices _values"),
    PrivateNames("utils/checkpoint.py", "_CheckpointFrame"),
)
READ_SCRIPTED = Ability(
    "the code and the attributes of a scripted module are not compared",
    PrivateNames("_C", "_jit_debug_module_iterators"),
    PrivateNames("_C.ScriptModule", "_get_method _method_names"),
)
NAME_WAITS = Ability(
    "reports of hangs and Python profiles may miss a wait inside DDP or backward",
    PrivateNames("distributed", "_broadcast_coalesced"),
    PrivateNames("autograd.graph", "_engine_run_backward", since=(2, 3)),
)
COUNT_ATTENTION = Ability(
    "estimate_model_flops is refused",
    PrivateNames("ops.aten", "_scaled_dot_product_flash_attention _scaled_dot_product_efficient_attention"),
    PrivateNames("ops.aten", "_scaled_dot_product_flash_attention_for_cpu", since=(2, 3)),
    PrivateNames("ops.aten", "_scaled_dot_product_cudnn_attention", since=(2, 3)),
)

ALL = tuple(value for value in list(globals().values()) if isinstance(value, Ability))
