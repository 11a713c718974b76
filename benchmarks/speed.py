"""Time each piece of work beside its peer, by CPU time on one thread.

    python benchmarks/speed.py [ROW ...]

Each side runs in a process of its own, in turns, and the best of its rounds counts. A peer that is
not installed (envpool, minigrid) is reported as such.
"""

import argparse
import json
import os
import subprocess
import sys

import workloads

ROUND_COUNT = 2
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}

DMC = {"cartpole": "CartpoleSwingup", "reacher": "ReacherEasy", "cheetah": "CheetahRun"}
DMC_REGIMES = (
    ("cheetah", "CheetahRun", "Camera"),
    ("walker", "WalkerWalk", "Color"),
    ("finger", "FingerSpin", "Combined"),
    ("cup", "CupCatch", "Decoy"),
    ("walker", "WalkerWalk", "Decoy"),  # the slowest id
)
GAMES = {
    "freeway": "Freeway",
    "pong": "Pong",
    "space_invaders": "SpaceInvaders",
    "boxing": "Boxing",
}
GRID, SYNTHETIC = "FourRooms-Distract-n30-v0", "Synthetic-Nonlinear-dw16-v0"
CHEETAH, REACHER = "DMC-CheetahRun-Occluded-v0", "DMC-ReacherEasy-Occluded-v0"

# row: (our workload, the peer's, the ratio to reach). A workload is a function and its arguments.
PEERS = {
    "fourrooms-vector": (["time_vector_steps", GRID, 1024], ["time_envpool_steps", 1024], 20),
    "fourrooms-single": (["time_single_steps", GRID, 50_000], ["time_minigrid_steps", 20_000], 2),
    **{
        f"dmc-{domain}": (
            ["time_single_steps", f"DMC-{name}-Occluded-v0", 1500],
            ["time_dm_control_steps", domain, 100],
            15,
        )
        for domain, name in DMC.items()
    },
    "dmc-vector": (
        ["time_dmc_vector_steps", CHEETAH, 32],
        ["time_dm_control_steps", "cheetah", 100],
        30,
    ),
    **{
        f"dmc-{domain}-{regime.lower()}": (
            ["time_single_steps", f"DMC-{name}-{regime}-v0", 1000],
            ["time_dm_control_steps", domain, 60],
            10,
        )
        for domain, name, regime in DMC_REGIMES
    },
    **{
        rom.replace("_", "-"): (
            ["time_single_steps", f"{name}-RAM-fs4-v0", 4000, 50],
            ["time_emulator_steps", 4000, rom],
            0.85,
        )
        for rom, name in GAMES.items()
    },
    "collection-occluders": (
        ["time_occluder_collection", CHEETAH, True],
        ["time_occluder_collection", CHEETAH, False],
        2.5,
    ),
    "train-mlp": (
        ["time_shared_loop", GRID, "quick", 150],
        ["time_plain_loop", GRID, "quick", 80],
        2,
    ),
    "train-cnn": (
        ["time_shared_loop", CHEETAH, "paper", 8],
        ["time_plain_loop", CHEETAH, "paper", 3],
        3.5,
    ),
    "train-float32": (
        ["time_shared_loop", GRID, "quick", 80, "float32"],
        ["time_plain_loop", GRID, "quick", 80],
        1,
    ),
    "scoring-grid": (["time_scoring_cells", GRID], ["time_training_cells", GRID], 3),
    "scoring-synthetic": (["time_scoring_cells", SYNTHETIC], ["time_training_cells", SYNTHETIC], 3),
    "scoring-reacher": (["time_scoring_cells", REACHER], ["time_training_cells", REACHER], 3),
}
# row: (the work at its usual size, at ten times that)
SCALING = {
    "synthetic-vector": (
        ["time_vector_steps", SYNTHETIC, 1024],
        ["time_vector_steps", SYNTHETIC, 10_240],
    ),
    "collection": (["time_collection", GRID, 1], ["time_collection", GRID, 10]),
    "collection-pixels": (["time_collection", CHEETAH, 0.03], ["time_collection", CHEETAH, 0.3]),
    "counterfactuals": (
        ["time_counterfactuals", SYNTHETIC, 160],
        ["time_counterfactuals", SYNTHETIC, 1600],
    ),
    "counterfactuals-dmc": (
        ["time_counterfactuals", CHEETAH, 16],
        ["time_counterfactuals", CHEETAH, 160],
    ),
    "mpc": (["time_planning", GRID, 1], ["time_planning", GRID, 10]),
}


def run_workload(workload):
    """Units of work per CPU second, or None if the workload's library is not installed."""
    command = [sys.executable, workloads.__file__, json.dumps(workload)]
    completed = subprocess.run(command, capture_output=True, text=True, env=os.environ | ONE_THREAD)
    if "ModuleNotFoundError" in completed.stderr:
        return None
    if completed.returncode:
        sys.exit(completed.stderr)
    return float(completed.stdout.split()[-1])


def measure_side_by_side(first, second, rounds):
    rates = [(run_workload(first), run_workload(second)) for _ in range(rounds)]
    return [None if None in side else max(side) for side in zip(*rates, strict=True)]


def format_rate(value):
    return "not installed" if value is None else f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", help=" ".join(all_rows := [*PEERS, *SCALING]))
    parser.add_argument("--rounds", type=int, default=ROUND_COUNT)
    arguments = parser.parse_args()
    for row in arguments.rows or all_rows:
        if row in PEERS:
            ours, peer = measure_side_by_side(*PEERS[row][:2], arguments.rounds)
            ratio = format_rate(ours and peer and ours / peer)
            report = f"ours {format_rate(ours)}/s, peer {format_rate(peer)}/s"
            report += f": ratio {ratio}, target {PEERS[row][2]}"
        elif row in SCALING:
            usual, large = measure_side_by_side(*SCALING[row], 1)
            report = f"{format_rate(usual)}/s, at ten times the size {format_rate(large)}/s"
        else:
            parser.error(f"no row is called {row}")
        print(f"{row:<20} {report}", flush=True)


if __name__ == "__main__":
    main()
