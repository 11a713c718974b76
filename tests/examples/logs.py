"""Read back what `--log` wrote, and the curve that it should equal."""

import csv
import json
import struct
from pathlib import Path
from types import SimpleNamespace

_BLOCK_SIZE, _HEADER_SIZE = 32768, 7
_LAST_CHUNK_TYPES = (1, 4)  # a whole record, or the end of one


def read_curve(directory, name):
    """Return the (step, value) pairs of one column of a cell's curve file."""
    with Path(directory, "curve.csv").open() as file:
        return [(int(row["step"]), float(row[name])) for row in csv.DictReader(file)]


def read_tensorboard(directory):
    """Return the (step, value) pairs of each scalar."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(directory)).Reload()
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def _iterate_wandb_records(path):
    """The file is a LevelDB log of protocol buffers, and wandb has no Python reader for it."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, offset, chunks = path.read_bytes(), _HEADER_SIZE, b""
    while offset + _HEADER_SIZE <= len(content):
        if (remainder := -offset % _BLOCK_SIZE) and remainder < _HEADER_SIZE:
            offset += remainder
            continue
        _, length, chunk_type = struct.unpack_from("<IHB", content, offset)
        offset += _HEADER_SIZE + length
        chunks += content[offset - length : offset]
        if chunk_type in _LAST_CHUNK_TYPES:
            yield Record.FromString(chunks)
            chunks = b""


def read_wandb(path):
    """Return the run record, the history rows, the summary and the exit code of an offline run."""

    def parse_items(items):
        return {
            item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items
        }

    run = SimpleNamespace(rows=[], summary={})
    for record in _iterate_wandb_records(path):
        match record.WhichOneof("record_type"):
            case "run":
                run.record, run.config = record.run, parse_items(record.run.config.update)
            case "history":
                run.rows.append(parse_items(record.history.item))
            case "summary":
                run.summary |= parse_items(record.summary.update)
            case "exit":
                run.exit_code = record.exit.exit_code
    return run
