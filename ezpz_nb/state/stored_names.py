"""The names of ezpz_nb that stored pickles may use, and where earlier releases had them.

A pickle names the functions that rebuild it and the classes of its objects. Every name that is loaded goes
through this module, so that a snapshot of any release still opens.
"""

from __future__ import annotations

# Snapshots written today name these, and otherwise only the classes of objects that users hold, such as a
# History or a backend. An entry is a whole module, or "module:name". A test checks that both holds.
STABLE = (
    "ezpz_nb.state.rebuilding",
    "ezpz_nb.state.classes:restore",
    "ezpz_nb.state.classes:fill",
    "ezpz_nb.state.stand_ins:StandIn",
    "ezpz_nb.frameworks.lookup:restore",
    "ezpz_nb.frameworks.accelerate:join_shared_state",
    "ezpz_nb.frameworks.accelerate:set_shared_states_at_commit",
    "ezpz_nb.frameworks.progress_bars:new_bar",
    "ezpz_nb.frameworks.bitsandbytes:paged_copy",
    "ezpz_nb.frameworks.compiled:compile_again",
    "ezpz_nb.frameworks.deepspeed.saving:new_after_start",
    "ezpz_nb.frameworks.deepspeed.saving:fill",
    "ezpz_nb.dist.devices:own_device",
    "ezpz_nb.dist.frameworks:start_deepspeed",
    "ezpz_nb.history.resuming",
    # The place in a cell.
    "ezpz_nb.frameworks.autolog",
    "ezpz_nb.frameworks.data_loaders",
    "ezpz_nb.frameworks.trainers:TrainerPlace",
    "ezpz_nb.frameworks.transformers",
    "ezpz_nb.history.automatic",
    "ezpz_nb.history.pipeline.batch:Axes",
    "ezpz_nb.history.rewinding:RunsPosition",
    "ezpz_nb.history.storage.curve:Axis",
    "ezpz_nb.history.storage.timeline",
    "ezpz_nb.loops.files:OpenFile",
    "ezpz_nb.loops.iterators",
    "ezpz_nb.loops.points",
    "ezpz_nb.loops.resizing",
    "ezpz_nb.loops.sources",
    "ezpz_nb.loops.undoing",
    "ezpz_nb.snapshot.objects:fill_backend",
    "ezpz_nb.snapshot.objects:new_event",
    "ezpz_nb.snapshot.objects:new_stream",
    "ezpz_nb.snapshot.objects:own_device_module",
    # Hooks that a rank puts on the user's classes and models.
    "ezpz_nb.backends.repeating:record_forward",
    "ezpz_nb.backends.unsharding:generate_on_replica",
    "ezpz_nb.backends.unsharding:generate_on_shards",
    "ezpz_nb.frameworks.hooking",
    "ezpz_nb.frameworks.lightning",
    "ezpz_nb.recovery.updates",
    "ezpz_nb.recovery.gradients:drop_once",
    "ezpz_nb.recovery.pending:before_forward",
    "ezpz_nb.recovery.repairing:refuse",
)

_REBUILDING = "ezpz_nb.state.rebuilding"

# A key is a module, or "module:name" for one of its names. When you move or rename anything that a snapshot
# can hold, add a line, and point the lines that led there to the new place.
RENAMED: dict[str, str] = {
    "ezpz_nb.compat.compiling:_blank": f"{_REBUILDING}:new",
    "ezpz_nb.compat.compiling:_compile": "ezpz_nb.frameworks.compiled:compile_again",
    "ezpz_nb.compat.compiling:_fill": f"{_REBUILDING}:fill_dict",
    "ezpz_nb.compat.compiling": "ezpz_nb.frameworks.compiled",
    "ezpz_nb.compat.pickling:_blank": f"{_REBUILDING}:allocate",
    "ezpz_nb.compat.pickling:_fill": f"{_REBUILDING}:fill_attributes",
    "ezpz_nb.compat.pickling:_fill_ddp": "ezpz_nb.frameworks.lookup:restore",
    "ezpz_nb.compat.pickling:_fill_sharded": "ezpz_nb.frameworks.lookup:restore",
    "ezpz_nb.engine.integrations.lightning": "ezpz_nb.frameworks.lightning",
    # The journal of a submitted notebook stores what its magics have returned.
    "ezpz_nb.notebook.execution.cell": "ezpz_nb.session.execution.cell",
    "ezpz_nb.notebook.inspection.frame": "ezpz_nb.session.inspection.frame",
    "ezpz_nb.notebook.inspection.result": "ezpz_nb.session.inspection.result",
    "ezpz_nb.snapshot.deepspeed_private:_fill": "ezpz_nb.frameworks.deepspeed.saving:fill",
    "ezpz_nb.snapshot.deepspeed_private:_new": "ezpz_nb.frameworks.deepspeed.saving:new_after_start",
    "ezpz_nb.snapshot.functions:_cached": f"{_REBUILDING}:cached",
    "ezpz_nb.snapshot.functions:_cell": f"{_REBUILDING}:cell",
    "ezpz_nb.snapshot.functions:_code": f"{_REBUILDING}:code",
    "ezpz_nb.snapshot.functions:_fill_cell": f"{_REBUILDING}:fill_cell",
    "ezpz_nb.snapshot.functions:_fill_function": f"{_REBUILDING}:fill_function",
    "ezpz_nb.snapshot.functions:_function": f"{_REBUILDING}:function",
    "ezpz_nb.snapshot.functions:_undecorated": f"{_REBUILDING}:undecorated",
    "ezpz_nb.snapshot.objects:_fill": f"{_REBUILDING}:fill_dict",
    "ezpz_nb.snapshot.objects:_fill_backend": "ezpz_nb.snapshot.objects:fill_backend",
    "ezpz_nb.snapshot.objects:_fill_tensor": f"{_REBUILDING}:fill_tensor",
    "ezpz_nb.snapshot.objects:_generator": f"{_REBUILDING}:generator",
    "ezpz_nb.snapshot.objects:_lock": f"{_REBUILDING}:lock",
    "ezpz_nb.snapshot.objects:_method": f"{_REBUILDING}:method",
    "ezpz_nb.snapshot.objects:_new": f"{_REBUILDING}:new",
    "ezpz_nb.snapshot.objects:_optimizer": f"{_REBUILDING}:optimizer",
    "ezpz_nb.snapshot.objects:_same": f"{_REBUILDING}:same",
    "ezpz_nb.snapshot.objects:_tensor": f"{_REBUILDING}:tensor",
    "ezpz_nb.snapshot.objects:_weak_reference": f"{_REBUILDING}:weak_reference",
    "ezpz_nb.snapshot.objects:_wrapper": f"{_REBUILDING}:tensor_subclass",
    "ezpz_nb.training.gradients": "ezpz_nb.recovery.gradients",  # a stored hook calls `_drop` there
    "ezpz_nb.training.hooks": "ezpz_nb.frameworks.hooking",
    "ezpz_nb.training.mending:_refuse": "ezpz_nb.recovery.repairing:refuse",
    "ezpz_nb.training.pending:_before_forward": "ezpz_nb.recovery.pending:before_forward",
    "ezpz_nb.training.registry": "ezpz_nb.recovery.registry",
    "ezpz_nb.training.updates": "ezpz_nb.recovery.updates",
    "ezpz_nb.transfer.classes": "ezpz_nb.state.classes",
}


def module_today(module: str) -> str:
    return RENAMED.get(module, module)


def name_today(module: str, qualified_name: str) -> tuple[str, str]:
    name, dot, rest = qualified_name.partition(".")
    module, name = RENAMED.get(f"{module}:{name}", f"{module_today(module)}:{name}").split(":")
    return module, name + dot + rest
