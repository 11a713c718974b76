"""Describe arms and claims in the studies' tables and figures."""

import math

from adjepa_bench.studies.design import Arm, Claim


def format_task(arm: Arm) -> str:
    arguments = ", ".join(f"{name}={value}" for name, value in arm.env_kwargs.items())
    return arm.task.removesuffix("-v0") + (f" ({arguments})" if arguments else "")


def format_model(arm: Arm) -> str:
    config = arm.config
    settings = [
        *[f"{config.get('rollout')}-step"] * ("rollout" in config),
        *[f"latent {config.get('latent_dim')}"] * ("latent_dim" in config),
        *["last checkpoint"] * (config.get("selection") == "last"),
        *[arm.precision] * (arm.precision != "auto"),
    ]
    name = arm.model + " with centering" * bool(config.get("centered"))
    return f"{name} ({', '.join(settings)})" if settings else name


def format_measure(claim: Claim) -> str:
    """Return what `claim` measures, without its task."""
    measure, subtrahend = claim.measure, claim.subtrahend
    text = f"{format_model(measure.arm)}: {measure.score}"
    if subtrahend is None:
        return text
    other = subtrahend.score if subtrahend.arm == measure.arm else f"{subtrahend.arm.model}'s"
    return f"{text} minus {other}"


def format_rule(claim: Claim) -> str:
    low, high = round(claim.low, 3), round(claim.high, 3)
    if math.isinf(low) or math.isinf(high):
        return f"≤ {high:g}" if math.isinf(low) else f"≥ {low:g}"
    return f"{low:g} to {high:g}"
