"""A model that sends a signal in the middle of its training."""

import os
import signal
from pathlib import Path

from models import Tiny

_latest = {}


class SendsSignal(Tiny):
    """Logs each step to the file `steps`. After step 12 it acts on the file `fault`.

    That file holds a signal's name, `self` or `parent`, and optionally `always`.
    """

    def loss(self, batch):
        _latest["step"] = round(float(batch.progress) * 20)
        return super().loss(batch)

    def after_step(self):
        with Path("steps").open("a") as log:
            log.write(f"{_latest['step']}\n")
        if _latest["step"] < 12 or not Path("fault").exists():
            return
        name, target, *always = Path("fault").read_text().split()
        if not always:
            Path("fault").unlink(missing_ok=True)
        with Path("pids").open("a") as log:
            log.write(f"{os.getpid()}\n")
        os.kill(os.getpid() if target == "self" else os.getppid(), getattr(signal, name))
        if target == "parent":
            signal.pause()
