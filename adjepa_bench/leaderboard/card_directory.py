"""Match a directory of model cards with results, to submit several models at once."""

from collections import defaultdict
from pathlib import Path

from adjepa_bench.errors import UsageError
from adjepa_bench.leaderboard.entries import read_card
from adjepa_bench.protocol import LEADERBOARD_SEEDS, PROTOCOL_VERSION
from adjepa_bench.results.schema import Result


def match_cards(
    card_directory: Path, stored: list[tuple[Path, Result]], budget: str | None
) -> tuple[dict[Path, list[tuple[Path, Result]]], list[str]]:
    """Find the cards `MODEL.toml` whose model has results for the current boards.

    Args:
        card_directory: A directory of cards, each named after a registered model.
        stored: Results of any models, each with its file.
        budget: Consider only the results of this budget.

    Returns:
        Each such card with its model's part of `stored`, and the names of the other models.

    Raises:
        UsageError: If a card is invalid, or no card's model has a result.
    """
    cards = {path.stem: path for path in sorted(card_directory.glob("*.toml"))}
    for path in cards.values():
        read_card(path)  # Fail before anything is submitted.
    labels = {
        result.label
        for _, result in stored
        if result.protocol_version == PROTOCOL_VERSION
        and result.seed in LEADERBOARD_SEEDS
        and budget in (None, result.budget)
    }
    if labels.isdisjoint(cards):
        raise UsageError(
            f"{card_directory} has no MODEL.toml for any model with protocol {PROTOCOL_VERSION} "
            f"results and a seed in {LEADERBOARD_SEEDS}; found results of {sorted(labels)}"
        )
    stored_by_label = defaultdict(list)
    for path, result in stored:
        stored_by_label[result.label].append((path, result))
    matches = {path: stored_by_label[model] for model, path in cards.items() if model in labels}
    return matches, [model for model in cards if model not in labels]
