"""Measure ezpz_nb beside its peers, and print a Markdown table: `python -m benchmarks [NAME ...]`."""

from __future__ import annotations

import argparse
import compileall

import ezpz_nb
from benchmarks import (
    autosave,
    gpu,
    inspection,
    logging_cost,
    loop_cost,
    metrics_replay,
    overhead,
    scale,
    snapshots,
    starting,
    training_speed,
    training_state,
    transfers,
    watched,
)
from benchmarks.bench import HEADING
from benchmarks.stand_ins.measures import stand_ins

BENCHMARKS = {
    function.__name__: function
    for function in (
        starting.startup,
        starting.first_step,
        overhead.cell,
        transfers.transfer,
        logging_cost.log,
        loop_cost.loops,
        loop_cost.automatic_chart,
        training_speed.training,
        watched.watched,
        overhead.growth,
        logging_cost.long_run,
        scale.faults,
        training_state.deep_model,
        snapshots.snapshot,
        snapshots.many_strings,
        snapshots.into,
        snapshots.dead_rank,
        autosave.autosave,
        inspection.inspection,
        scale.scale,
        stand_ins,
        metrics_replay.gathering,
        autosave.restarts,
        gpu.gpu,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"any of {', '.join(BENCHMARKS)} (default: all but the last two)",
    )
    names = parser.parse_args().names or [name for name in BENCHMARKS if name not in ("restarts", "gpu")]
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"unknown benchmark {min(unknown)!r}: choose from {', '.join(BENCHMARKS)}")
    compileall.compile_dir(ezpz_nb.__path__[0], quiet=1)  # as pip does for the peers, but not for a checkout
    print(HEADING)
    for name in names:
        for row in BENCHMARKS[name]():
            print(row.markdown(), flush=True)


if __name__ == "__main__":
    main()
