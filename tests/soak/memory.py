"""Runs tests/pinning with one seed after another."""

import collections
import json
import subprocess

from private_daemon import PATIENCE_SECONDS, Failure

STEPS = 500


def run_seed(options, daemon, seed):
    command = [str(options.build / "tests/pinning/pinning_test"), str(seed), str(STEPS)]
    environment = {**daemon.environment, "URNIC_CLI": options.build / "src/cli/urnic"}
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True,
                              timeout=5 * PATIENCE_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise Failure(f"hang: {' '.join(command)}") from None
    history = done.stdout.splitlines()
    if done.returncode != 0:
        raise Failure("\n".join([f"unlike pinned memory: {' '.join(command)} ended with status "
                                 f"{done.returncode}, after", *history[-20:], done.stderr]))
    return json.loads(history[-1])


def soak(options, daemon):
    totals = collections.Counter()
    for seed in range(options.seed, options.seed + options.memory_seeds):
        totals.update(run_seed(options, daemon, seed))
    print(f"memory: {options.memory_seeds} seeds of {STEPS} steps,",
          ", ".join(f"{name} {count:,}" for name, count in totals.items()), flush=True)
