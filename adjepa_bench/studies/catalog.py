"""Define the studies. Each function takes `full`, which selects the paper's whole grid.

Every number here is the paper's, or a bound that was chosen from the paper's before any run.
Settings that were chosen after a claim had failed are marked as a retry.
"""

from collections.abc import Callable
from dataclasses import replace
from itertools import product
from typing import Any

from adjepa_bench.studies.design import (
    Arm,
    Claim,
    ParameterSweep,
    Study,
    claim_at_least,
    claim_at_most,
    claim_within_tolerance,
)

CORRELATED, FREEWAY = "FourRooms-Correlated-n30-v0", "Freeway-RAM-fs4-v0"
CARTPOLE, REACHER, CHEETAH = "CartpoleSwingup", "ReacherEasy", "CheetahRun"
HOSTS = ("repo", "tia")  # the models to which the paper applies centering after training
_ONE_STEP = {"rollout": 1}  # the paper's loss (section 3.3)
_SHARED_RATE = {"learning_rate": 3e-4}  # the default of every variant but `gated`
_PROBE_BATCHES = 60_000  # of the paper's FourRooms probe runs (its table 1)


def _list_loss_configs(full: bool) -> list[dict[str, Any]]:
    """Return the paper's loss and, below the `paper` budget, the default that the boards train."""
    return [_ONE_STEP] if full else [_ONE_STEP, {}]


def _get_grid_id(n: int) -> str:
    return f"FourRooms-Distract-n{n}-v0"


def _get_dmc_id(domain: str, regime: str = "Occluded") -> str:
    return f"DMC-{domain}-{regime}-v0"


def _make_variant_arm(model: str, task_id: str) -> Arm:
    """Return a variant under the settings that the paper's five share."""
    return Arm(model, task_id, _SHARED_RATE if model == "gated" else {})


def _make_probe_arm(model: str, n: int, latent: int = 64) -> Arm:
    config, is_headline = _ONE_STEP | {"latent_dim": latent}, (n, latent) == (30, 64)
    return Arm(
        model, _get_grid_id(n), config, paper_batches=_PROBE_BATCHES, is_headline=is_headline
    )


def _make_synthetic_arm(model: str, name: str = "Linear-dw16", **env_kwargs: Any) -> Arm:
    return Arm(model, f"Synthetic-{name}-v0", _ONE_STEP, env_kwargs)


def _make_gridworld_probes(full: bool) -> Study:
    paper_values = {
        "centered": {0: 0.31, 10: 0.55, 30: 0.73, 60: 0.69},
        "noncentered": {0: 0.18, 10: 0.21, 30: 0.0, 60: 0.0},
    }
    claims = [
        claim_within_tolerance(_make_probe_arm(model, n), "recover", value)
        for model, values in paper_values.items()
        for n, value in values.items()
    ]
    for model in ("centered", "noncentered", "standard") if full else ("centered",):
        claims.append(claim_at_least(_make_probe_arm(model, 0), "separation", 0.64, "1.28"))
        claims.append(claim_at_most(_make_probe_arm(model, 30), "separation", 0.02, "0.002"))
    for model, n in (("centered", 0), ("centered", 10), ("noncentered", 10)):
        claims.append(
            claim_within_tolerance(
                _make_probe_arm(model, n, 128), "recover", paper_values[model][n]
            ).as_retry()
        )
    settings = (
        "A latent of 64, which is narrower than the distractor field. At the `paper` budget, "
        f"training takes the paper's {_PROBE_BATCHES:,} steps."
    )
    return Study("Gridworld probes", settings, claims)


def _make_gridworld_control(full: bool) -> Study:
    decomposed = ("centered", "gated") if full else ("centered",)
    counts = (10, 30, 60) if full else (30,)
    claims = [
        claim_within_tolerance(_make_variant_arm(m, _get_grid_id(n)), "mpc", 0.92, 0.93)
        for m in decomposed
        for n in counts
    ]
    claims.append(claim_within_tolerance(Arm("standard", _get_grid_id(30)), "mpc", 0.57))
    claims += [
        claim_within_tolerance(_make_variant_arm(m, CORRELATED), "mpc", 0.55, 0.57)
        for m in (*decomposed, "standard")
    ]
    narrow = Arm("centered", CORRELATED, {"latent_dim": 64})
    claims.append(claim_within_tolerance(narrow, "mpc", 0.55, 0.57).as_retry())
    settings = "The defaults: a three-step loss and a latent of 256. The planner is ours."
    return Study("Gridworld control", settings, claims)


def _make_synthetic_grid(full: bool) -> Study:
    all_names = [f"{mixing}-dw{d}" for mixing in ("Linear", "Nonlinear") for d in (2, 4, 8, 16, 32)]
    claims = []
    for name in all_names if full else ("Linear-dw16", "Nonlinear-dw16"):
        centered = _make_synthetic_arm("centered", name)
        claims += [
            claim_within_tolerance(centered, "recover", 0.87, 0.93),
            claim_within_tolerance(centered, "reject", 0),
        ]
        claims.append(
            claim_within_tolerance(_make_synthetic_arm("noncentered", name), "reject", 0.74, 0.97)
        )
    high_dimensional = _make_synthetic_arm("standard", "Linear-dw32")
    claims += [
        claim_within_tolerance(_make_synthetic_arm("standard", "Linear-dw2"), "recover", 0.88),
        claim_within_tolerance(high_dimensional, "recover", 0.02),
        claim_within_tolerance(
            replace(high_dimensional, config=_ONE_STEP | {"latent_dim": 16}), "recover", 0.02
        ).as_retry(),
        claim_within_tolerance(_make_synthetic_arm("centered", "Correlated-dw16"), "reject", 0.17),
    ]
    settings = (
        "A one-step loss and a latent of 64. The retry's latent is narrower than the nuisance."
    )
    return Study("Synthetic grid", settings, claims)


def _make_predictability(full: bool) -> Study:
    def make_random_walk_arm(model: str, noise: float = 0.15) -> Arm:
        return _make_synthetic_arm(model, nuisance_speed=0, nuisance_noise=noise)

    claims = [
        claim_within_tolerance(_make_synthetic_arm("noncentered"), "reject", 0.947),
        claim_within_tolerance(make_random_walk_arm("noncentered"), "reject", 0.022),
        claim_within_tolerance(make_random_walk_arm("noncentered"), "reject_state", 0.8),
        claim_within_tolerance(
            make_random_walk_arm("noncentered", 0.05), "reject_state", 0.8
        ).as_retry(),
    ]
    if full:
        claims += [
            claim_within_tolerance(make_random_walk_arm("centered"), name, 0)
            for name in ("reject", "reject_state")
        ]
    settings = (
        "As the synthetic grid. The paper does not give its noise; at our unpredictable end the "
        "nuisance is a random walk that does not rotate."
    )
    return Study("Predictability", settings, claims)


def _make_sampled_centering(full: bool) -> Study:
    continuous = _make_synthetic_arm("centered", "Continuous-dw16")
    claims = [
        claim_within_tolerance(continuous, "recover", 0.87),
        claim_within_tolerance(continuous, "reject", 0),
        claim_within_tolerance(
            replace(continuous, env_kwargs={"correlated": True}), "reject", 0.19
        ),
    ]
    domains = (CARTPOLE, REACHER, CHEETAH) if full else (REACHER,)
    for config, domain in product(_list_loss_configs(full), domains):
        arm = Arm("centered", _get_dmc_id(domain), config)
        claims += [
            claim_at_least(arm, "recover_k16", 0.1, "rises from about 0").subtract(
                arm, "recover_k2"
            ),
            claim_at_most(arm, "recover_k32", 0.05, "0.04 on reacher").subtract(arm, "recover_k16"),
        ]
    settings = (
        "The generator as in the synthetic grid, and a latent of 64 on DMC. `recover_kK` centers "
        "on the paper's proposal of K actions, drawn anew for each row with the executed one in it."
    )
    return Study("Sampled centering", settings, claims)


def _make_occluded_dmc(full: bool) -> Study:
    domains = (CARTPOLE, REACHER, CHEETAH) if full else (REACHER, CHEETAH)
    gaps = {CARTPOLE: "-0.04", REACHER: "-0.15", CHEETAH: "0.03"}
    claims = []
    for config in _list_loss_configs(full):
        for domain in domains:
            centered = Arm("centered", _get_dmc_id(domain), config)
            claims.append(claim_within_tolerance(centered, "recover", 0.25, 0.53))
            claims.append(
                claim_within_tolerance(replace(centered, model="noncentered"), "recover", 0, 0.13)
            )
        for domain in gaps if full else (CHEETAH,):
            centered = Arm("centered", _get_dmc_id(domain, "Correlated"), config)
            claim = claim_at_most(centered, "recover", 0.1, gaps[domain])
            claims.append(claim.subtract(replace(centered, model="noncentered")))
    return Study("Occluded DMC", "Three frames and a latent of 64.", claims)


def _make_freeway(full: bool) -> Study:
    paper_values = {2: (0.877, "0.067"), 4: (0.838, "0.081"), 8: (0.795, "0.112")}

    def make_claims(arm: Arm, frameskip: int = 4) -> list[Claim]:
        value, margin = paper_values[frameskip]
        claims = [
            claim_within_tolerance(arm, "recover", value),
            claim_at_least(arm, "recover", 0.02, margin).subtract(arm.get_action_only_arm()),
        ]
        if full or frameskip == 4:
            claims.append(
                claim_within_tolerance(
                    replace(arm, model="noncentered"), "reject_state", 0.545, 0.612
                )
            )
            claims.append(claim_within_tolerance(arm, "reject_latent", 0.87))
        return claims

    claims = []
    for config, frameskip in product(_list_loss_configs(full), paper_values):
        claims += make_claims(Arm("centered", f"Freeway-RAM-fs{frameskip}-v0", config), frameskip)
    stock = Arm("centered", FREEWAY, env_kwargs={"stock_traffic": True})
    wide = replace(stock, config=_ONE_STEP | {"latent_dim": 256}, precision="float32")
    retries = make_claims(wide)
    if not full:
        retries.append(claim_within_tolerance(stock, "recover", 0.838))
        retries += make_claims(replace(stock, config={"selection": "last"}))
    claims += [claim.as_retry() for claim in retries]
    settings = (
        "Three frames and a latent of 64. Test traffic is new to the model. The retries use the "
        "game's own traffic, as the paper does. Rows that differ in precision differ in more than "
        "the setting that they name."
    )
    return Study("Freeway", settings, claims)


def _make_post_hoc(full: bool) -> Study:
    claims = [
        claim_within_tolerance(_make_probe_arm("standard", 30), "recover_centered", 0.7),
        claim_within_tolerance(_make_probe_arm("noncentered", 30), "recover_centered", 0.69),
        claim_within_tolerance(
            _make_probe_arm("noncentered", 30, 128), "recover_centered", 0.69
        ).as_retry(),
    ]
    for domain in (CARTPOLE, REACHER, CHEETAH) if full else (CHEETAH,):
        for host in (Arm(model, _get_dmc_id(domain, "Video")) for model in HOSTS):
            claims += [
                claim_within_tolerance(host, "recover", 0, 0.05),
                claim_within_tolerance(host, "recover_stochastic", 0, 0.05).as_retry(),
                claim_within_tolerance(host, "recover_centered", 0.19, 0.52),
                claim_within_tolerance(
                    replace(host, config={"centered": True}), "recover", 0.17, 0.58
                ),
            ]
    settings = (
        "FourRooms as in the gridworld probes. The hosts are our small re-implementations, trained "
        "offline under generated video; the paper's trained online for 500,000 steps under DAVIS. "
        "`recover_stochastic` reads a host's stochastic state, without its recurrent belief."
    )
    return Study("Post-hoc centering", settings, claims)


def _make_steering(full: bool) -> Study:
    paper_values = {"centered": 0.27, "gated": 0.26, "noncentered": 0, "standard": 0.02}
    claims = [
        claim_within_tolerance(_make_variant_arm(model, _get_dmc_id(CHEETAH)), "steering", v)
        for model, v in paper_values.items()
    ]
    claims += [
        claim_at_least(
            Arm(host, _get_dmc_id(domain, "Video")), "steering_centered", 0.05, "0.09 to 0.41"
        )
        for domain in ((CARTPOLE, REACHER, CHEETAH) if full else (CHEETAH,))
        for host in HOSTS
        if (host, domain) not in (("tia", CARTPOLE), ("repo", REACHER))  # not claimed
    ]
    settings = (
        "The defaults. Our decoder stops early, so a latent that holds no state steers exactly 0; "
        "the paper reads its decoder even at a test R² of -1.8 to -3.6. A host's whole latent is "
        "pushed, including its memory of actions."
    )
    return Study("Steering", settings, claims)


def _make_negative_results(full: bool) -> Study:
    gated, centered = (_make_variant_arm(m, _get_grid_id(30)) for m in ("gated", "centered"))
    fixed = Arm("centered", _get_grid_id(0), env_kwargs={"goal": [7, 9]})
    terminating = replace(fixed, env_kwargs=fixed.env_kwargs | {"terminate_on_goal": True})
    reacher = Arm("centered", _get_dmc_id(REACHER))
    claims = [
        claim_within_tolerance(gated, score, 0).subtract(centered)
        for score in ("recover", "reject", "mpc")
    ]
    claims += [
        claim_at_least(Arm(model, FREEWAY, config), "loss_picks_collapsed", 0.25, "17 of 36 runs")
        for config in _list_loss_configs(full)
        for model in (("centered", "noncentered", "standard") if full else ("centered",))
    ]
    claims += [
        claim_within_tolerance(terminating, "mpc", 0),
        claim_within_tolerance(fixed, "mpc", 1),
    ]
    claims.append(claim_at_most(reacher, "mpc", 0.05, "below 0").subtract(reacher, "mpc_random"))
    settings = (
        "The gate is inert if it changes no score. `loss_picks_collapsed` is 1 if "
        "the checkpoint with the lowest validation loss is under the separation threshold."
    )
    return Study("Negative results", settings, claims)


def _make_capacity(full: bool) -> ParameterSweep:
    arms = [
        Arm("centered", _get_grid_id(n), {} if size == 256 else {"latent_dim": size})  # the default
        for n in ((0, 10, 30, 60) if full else (10, 30, 60))
        for size in (32, 64, 128, 256)
    ]
    settings = "Ours, not the paper's. `centered` with its three-step loss; only the latent varies."
    scores = ("overall", "leak", "recover", "reject", "separation")
    return ParameterSweep("Latent size against distractor count", settings, arms, scores)


STUDIES: dict[str, Callable[[bool], Study | ParameterSweep]] = {
    "gridworld-probes": _make_gridworld_probes,
    "gridworld-control": _make_gridworld_control,
    "synthetic-grid": _make_synthetic_grid,
    "predictability": _make_predictability,
    "sampled-centering": _make_sampled_centering,
    "occluded-dmc": _make_occluded_dmc,
    "freeway": _make_freeway,
    "post-hoc": _make_post_hoc,
    "steering": _make_steering,
    "negative-results": _make_negative_results,
    "capacity": _make_capacity,
}


def list_required_scores(arm: Arm) -> set[str]:
    """Return the scores that any study, at any budget, reads from `arm`. Studies share records."""
    return {
        measure.score
        for make_study in STUDIES.values()
        for budget in ("quick", "paper")
        for measure, _ in make_study(budget == "paper").list_requirements(budget)
        if measure.arm == arm
    }
