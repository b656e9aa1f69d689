"""Saving a run between two epochs, and resuming it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from schuss.train.checkpoint.file import Checkpoint, State
from schuss.train.checkpoint.train_state import TrainState
from schuss.train.data.sampler import Sampler
from schuss.train.history import History
from schuss.train.process_group import ProcessGroup
from schuss.train.step.snapshot import Snapshot
from schuss.train.strategies.base import Strategy


@dataclass
class Checkpointer:
    """Every rank makes the same calls, and rank 0 alone touches the file."""

    file: Checkpoint
    train_state: TrainState
    sampler: Sampler
    world: ProcessGroup

    def read(self) -> State | None:
        return self.world.run_on_root(self.file.read)

    def restore(self, saved: State, callbacks_say_stop: Callable[[History], bool]) -> tuple[History, bool]:
        """Before compiling. Returns the history, and whether the callbacks stop the run again."""
        self.train_state.restore(saved)
        history, stopped_again = History.from_state(saved["history"]), False
        if history.stop_reason == "callback":  # they are asked again, but their work is in the file
            history.stop_reason = None
            self.train_state.changes.drop_latest_groups()
            stopped_again = callbacks_say_stop(history)
            history.stop_reason = "callback"
            self.train_state.restore(saved)
        return history, stopped_again

    def resume(self, saved: State, strategy: Strategy) -> Snapshot | None:
        """After compiling. Returns the best weights so far."""
        names, best = self.train_state.names(), saved["best"]
        self.sampler.resume(saved["order"])
        if saved["tuning"] is not None:
            strategy.resume(saved["tuning"], names)
        held = (storage for storage, name in names.items() if name in best)
        return None if best is None else Snapshot(held).holding(best, names)

    def note_layout(self) -> None:
        """Before compiling, so that a run that resumes compiles from the same start, to the same code."""
        self._strides = self.train_state.strides()

    def is_due(self) -> bool:
        return self.world.broadcast(self.file.due)

    def write(self, history: History, best: Snapshot | None, strategy: Strategy | None) -> None:
        """There is no strategy if the next epoch would compile anew."""
        self.world.run_on_root(partial(self.file.write, partial(self._state, history, best, strategy)))

    def _state(self, history: History, best: Snapshot | None, strategy: Strategy | None) -> State:
        names = self.train_state.names()
        strides = self.train_state.strides() if strategy is None else self._strides
        return {
            **self.train_state.state(),
            "strides": {name: strides[storage] for storage, name in names.items() if storage in strides},
            "order": self.sampler.state(),
            "history": history.state(),
            "best": None if best is None else best.by_name(names),
            "tuning": None if strategy is None else strategy.state(names),
        }
