"""Evaluate claims and parameter sweeps on the stored records."""

from dataclasses import dataclass
from statistics import fmean

from adjepa_bench.studies.design import Arm, Claim, Measure, ParameterSweep
from adjepa_bench.studies.records import StudyRecords

NOT_RUN = "not run"


@dataclass(frozen=True)
class ClaimResult:
    claim: Claim
    values: list[float]  # one for each seed that has a valid record
    required_seed_count: int
    floor: float | None
    precisions: list[str]  # of the trainings behind `values`

    @property
    def verdict(self) -> str:
        if not self.values:
            return NOT_RUN
        holds = self.claim.low <= fmean(self.values) <= self.claim.high
        verdict = "reproduced" if holds else "not reproduced"
        prefix = "provisionally " * (len(self.values) < self.required_seed_count)
        return prefix + verdict + " on a retry" * self.claim.is_retry


@dataclass(frozen=True)
class SweepPoint:
    """One arm of a parameter sweep."""

    arm: Arm
    latent_size: int
    values_by_score: dict[str, list[float]]  # one for each seed that has a valid record


def evaluate_claim(claim: Claim, records: StudyRecords) -> ClaimResult:
    """Return the claim's value for each seed whose records are valid for its scores."""
    values = _read_values(claim.measure, records)
    if claim.subtrahend:
        others = _read_values(claim.subtrahend, records)
        values = {seed: value - others[seed] for seed, value in values.items() if seed in others}
    precisions = {
        record.result.training_precision
        for term in filter(None, (claim.measure, claim.subtrahend))
        for seed in values
        if (record := records.read(term.arm, seed))
    }
    floor_measure = claim.get_floor_measure()
    floors = _read_values(floor_measure, records) if floor_measure else {}
    return ClaimResult(
        claim,
        list(values.values()),
        len(claim.get_seeds(records.budget)),
        fmean(floors.values()) if floors else None,
        sorted(filter(None, precisions)),
    )


def evaluate_sweep(sweep: ParameterSweep, records: StudyRecords) -> list[SweepPoint]:
    """Return a point for each arm that has a record."""
    points = []
    for arm in sweep.arms:
        arm_records = (records.read(arm, seed) for seed in arm.get_seeds(records.budget))
        if record := next(filter(None, arm_records), None):
            values = {s: [*_read_values(Measure(arm, s), records).values()] for s in sweep.scores}
            points.append(SweepPoint(arm, record.result.latent_size, values))
    return points


def _read_values(measure: Measure, records: StudyRecords) -> dict[int, float]:
    return {
        seed: value
        for seed in measure.arm.get_seeds(records.budget)
        if (record := records.read(measure.arm, seed))
        and (value := record.scores.get(measure.score)) is not None
    }
