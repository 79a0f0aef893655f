"""Each private name of torch is listed, and costs one ability when it is gone.

Deleting a name would break torch itself. So a copy of ezpz_nb misspells it, which is what a rename comes to.
"""

import ast
import re
import runpy
import shutil
from pathlib import Path

import pytest

import ezpz_nb
from ezpz_nb.compat import abilities
from ezpz_nb.inspection.holdings import OF_EVERY_MODULE
from tests.notebook.helpers import assert_collectives_work, by_rank, fails_on_ranks, on_ranks

PACKAGE = Path(ezpz_nb.__file__).parent
ABILITIES = {key: value for key, value in vars(abilities).items() if isinstance(value, abilities.Ability)}
LISTED = {name for ability in abilities.ALL for names in ability.needs for name in names.names.split()}
NEEDED = [
    (key, name)
    for key, ability in ABILITIES.items()
    for names in ability.needs
    if names.since <= abilities.torch_version() < names.before
    for name in names.names.split()
]
# The standard library's, Jupyter's, ipyparallel's, mpi4py's, pyinstrument's, anywidget's, Lightning's,
# Accelerate's, tqdm's; suffixes;
# and an attribute of a History in snapshots of version 1.
NOT_TORCHS = """_exit _getframe _current_frames _run_exitfuncs _reconstructor _fields _replace _actions _publish_status
_showtraceback _aborting _render_traceback_ _repr_mimebundle_ _set_abort_status _active_session _esm _css
_name_ _purge_stalled_registration _available _hooks _backward _state_dict _poll
_reloader _EvaluationLoop _LoggerConnector _batches_that_stepped _progress _stepped _next_step _exit_code
_trainer _metric_attributes _shared_state _cpu _dataloader_references_ref _original_forward _is_accelerate_prepared
_hf_peft_config_loaded _tr_loss _maybe_log_save_evaluate _save_checkpoint _combined_loader _TrainingEpochLoop
_sdp _sdp_enabled _split_k _instances _get_free_pos _shell_parent"""


def private_names(path):
    """Attributes and strings that look private, except on `self`."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
            name = node.attr
        else:
            name = node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else ""
        if re.fullmatch(r"_(?!ezpz)[A-Z]?[a-z]\w+", name):
            yield name


def hide(names, folder):
    copy = shutil.copytree(PACKAGE, folder / "ezpz_nb")
    for path in (*(copy / "compat").glob("*.py"), *(copy / "frameworks").glob("*.py")):
        before = r"\b" if path.name == "abilities.py" else '(?<=[."])'
        path.write_text(re.sub(rf"{before}({'|'.join(names)})\b", r"\1_gone", path.read_text()))


@pytest.mark.faults
def test_this_torch_has_every_name():
    assert abilities.problems() == []


def test_no_private_name_is_used_unlisted_or_outside_compat_and_frameworks():
    sources = [
        path
        for path in PACKAGE.rglob("*.py")
        if "deepspeed" not in f"{path.parent.name}/{path.name}" or path.name == "deepspeed.py"
    ]
    text = "".join(path.read_text() for path in sources)
    known = {*re.findall(r"(?:def |self\.)(_\w+)", text), *NOT_TORCHS.split()}
    for path in sources:
        found = set(private_names(path))
        if path.parent.name in ("compat", "frameworks"):
            assert found - LISTED - known <= {"_distributed_c10d", "_stream", "_utils", *OF_EVERY_MODULE}, (
                path
            )
        else:
            assert not found - known, path


@pytest.mark.parametrize("key, name", NEEDED)
def test_a_missing_name_turns_off_its_ability_alone(key, name, tmp_path):
    source = re.sub(rf"\b{name}\b", f"{name}_gone", Path(abilities.__file__).read_text())
    (tmp_path / "changed.py").write_text(source)
    lines = runpy.run_path(str(tmp_path / "changed.py"))["problems"]()
    assert len(lines) == len({each for each, needed in NEEDED if needed == name})
    assert any(f"{name}_gone" in line and line.endswith(f"so {ABILITIES[key].loss}.") for line in lines)


TRAINING = """
net = torch.nn.Linear(4, 4)
if sharded:
    from torch.distributed.fsdp import fully_shard
model = fully_shard(net) if sharded else torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
def step(fails=False):
    loss = model(torch.ones(4)).sum()
    assert not fails, "on purpose"
    loss.backward(); optimizer.step(); ezpz.log(loss=loss)
step(); step()
numbers = torch.arange(3) + rank
"""


@pytest.mark.names
@pytest.mark.parametrize("key", dict(NEEDED))
def test_a_cluster_says_what_is_off_and_does_the_rest(own_kernel, key, tmp_path):
    """Any one name turns the ability off, so the ranks must then do without all of them."""
    names = [name for each, name in NEEDED if each == key]
    hide(names, tmp_path)
    started = own_kernel.run(f"%ezpz_cluster restart --reset-flags -n 2 --env PYTHONPATH={tmp_path}").text
    assert all(f"{name}_gone" in started for name in names) and started.count(ABILITIES[key].loss) == 1
    on_ranks(own_kernel, f"sharded = {key == 'RESET_FSDP'}{TRAINING}")
    own_kernel.run("%ezpz_pull numbers --rank 1")
    assert own_kernel.value("numbers.tolist()") == [1, 2, 3]
    assert own_kernel.value("len(get_ipython().run_line_magic('ezpz_metrics', ''))") == 2

    error = fails_on_ranks(own_kernel, "step(fails=rank == 1)").error
    assert error.startswith("Rank 1 raised AssertionError")
    if key == "RECOVER":
        assert "Recovery is off" in error and "Stuck, and cannot be freed: rank 0" in error
    elif key == "REBUILD":
        assert f"{names[0]}_gone" in error and by_rank(own_kernel, "numbers.tolist()") == [
            [0, 1, 2],
            [1, 2, 3],
        ]
    elif key in ("RESET_DDP", "RESET_FSDP"):
        assert re.search("cannot make `(model|net)` forget", error)
        assert_collectives_work(own_kernel)
    else:
        on_ranks(own_kernel, "step()")


@pytest.mark.names
def test_the_doctor_says_it_too_and_its_drills_fail(own_kernel, tmp_path):
    hide(["_register_backend"], tmp_path)
    report = own_kernel.run(f"%ezpz_cluster doctor --recovery -n 2 --env PYTHONPATH={tmp_path}").text
    assert re.search(r"warn +Torch .*lacks _register_backend_gone", report)
    assert re.search(r"FAIL +Error", report) and re.search(r"FAIL +Deadlock", report)
