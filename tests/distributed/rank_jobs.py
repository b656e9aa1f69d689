"""What the ranks run: `mpiexec -n 3 python rank_jobs.py FOLDER JOB...`. Each job works alone, too."""

import os
import pickle
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np

import schuss
from schuss import nn, optim
from schuss.nn import functional as F

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((68, 4)) + 3  # 68 = 6 × 11 + 2: uneven shares, and a last batch of two rows
Y = (X @ RANDOM.standard_normal((4, 3)) + RANDOM.standard_normal((68, 3)) * 9).argmax(1)


class Job:
    def __init__(self, folder, comm=None):
        self.folder, self.comm, self.rank = folder, comm, comm.rank if comm else 0
        self.ranks = comm.size if comm else 1

    def network(self, plain=False):
        """Every rank draws other weights, and must take the first one's."""
        schuss.manual_seed(self.rank)
        middle = [] if plain else [nn.BatchNorm1d(5), nn.Dropout(0.2)]
        return nn.Sequential(nn.Linear(4, 5, bias=plain), *middle, nn.Tanh(), nn.Linear(5, 3)).double()

    def fit(self, *data, model=None, method=None, **options):
        model = model or self.network()
        optimizer = (method or partial(optim.Adam, lr=0.02))(model.parameters())
        if len(data) != 1:
            data, options = data or (X, Y), {"batch_size": 11, **options}
        options = {"loss": F.cross_entropy, "epochs": 3, "progress": False, **options}
        history = schuss.fit(model, *data, optimizer=optimizer, comm=self.comm, **options)
        state = {name: each.cpu().numpy() for name, each in model.state_dict().items()}
        return {**state, **history.scores(), "norms": history.grad_norm, "best": history.best_epoch}

    def own(self, array):
        """Shards of very different sizes."""
        edges = [0, *(2**rank for rank in range(1, self.ranks)), None]
        return array[edges[self.rank] : edges[self.rank + 1]]

    @property
    def sharded(self):
        return {"sharded": self.comm is not None}

    # Those that end as one process does

    def common_rows(self):
        """Validation has fewer rows than there are ranks, and only the last rank asks to stop."""
        stop = [lambda history: len(history.loss) == 4] if self.rank == self.ranks - 1 else []
        options = {"validation": (X[:3], Y[:3]), "metrics": "accuracy", "patience": 5, "callbacks": stop}
        return self.fit(epochs=9, average=0.9, **options)

    def ignored_labels_and_a_transform(self):
        labels = np.where(np.arange(len(Y)) % 3, Y, -100)
        options = {"transform": lambda x: x + schuss.randn_like(x), "clip_norm": 0.1}
        return self.fit(X[:60], labels[:60], model=self.network(plain=True), batch_size=10, **options)

    def a_summed_loss_and_accumulation(self):
        options = {"loss": nn.MSELoss(reduction="sum"), "accumulate": 4, "schedule": "cosine"}
        return self.fit(X[:60], X[:60, :3], model=self.network(plain=True), batch_size=10, **options)

    def lbfgs(self):
        method = partial(optim.LBFGS, max_iter=2)
        return self.fit(X[:60], Y[:60], model=self.network(plain=True), method=method, batch_size=10)

    def an_automatic_rate(self):
        method = partial(optim.SGD, lr="auto")
        return self.fit(method=method)

    def a_common_source(self):
        batches = [(X[start : start + 11], Y[start : start + 11]) for start in range(0, len(X), 11)]
        return self.fit(batches, validation=batches[:3], average=0.9)

    def shards(self):
        x, y = self.own(X), self.own(Y)
        options = {"class_weight": "balanced", "validation": (x, y), "metrics": "accuracy"}
        return self.fit(x, y, model=self.network(plain=True), batch_size=None, **options, **self.sharded)

    def sharded_sources(self):
        """Each rank has one batch more than the one before."""
        steps = [[slice(4 * k, 4 * k + 4) for k in ranks] for ranks in ([0, 1, 2], [3, 4], [5])]
        if self.comm is None:
            picks = [slice(step[0].start, step[-1].stop) for step in steps]
        else:
            picks = [step[self.rank - 3] for step in steps if 3 - self.rank <= len(step)]
        batches = [(X[rows], Y[rows]) for rows in picks]
        return self.fit(batches, model=self.network(plain=True), **self.sharded)

    def resumed(self):
        return self.fit(epochs=4, checkpoint=self.folder / "run", progress=True)

    # Others

    def resumed_shards(self):
        x, y = X[self.rank : 24 : self.ranks], Y[self.rank : 24 : self.ranks]
        options = {"batch_size": 6, "epochs": self.ranks, "checkpoint": self.folder / "shards"}
        return self.fit(x, y, model=self.network(plain=True), sharded=True, **options)

    def threads(self):
        seen = []
        self.fit(epochs=1, callbacks=lambda history: seen.append(schuss.get_num_threads()))
        return seen[0], schuss.get_num_threads()

    def refusals(self):
        class Own(nn.Linear):
            def forward(this, x):
                return super().forward(x.tanh() if self.rank else x.relu())

        def lower_one_rate(parameters):
            optimizer = optim.Adam(parameters)
            callbacks.append(lambda history: self.rank or optimizer.param_groups[0].update(lr=0))
            return optimizer

        callbacks, batch = [], (X[:11], Y[:11])
        attempts = [
            lambda: self.fit(method=lower_one_rate, callbacks=callbacks),
            lambda: self.fit([batch, (X[:11], (Y[:11] + self.rank) % 3)]),
            lambda: self.fit(model=self.network(plain=self.rank == 1)),
            lambda: self.fit(model=Own(4, 3)),
            lambda: self.fit(X + self.rank, Y),
            lambda: self.fit(epochs=1 + self.rank),
            lambda: self.fit(X, np.append(Y[:-1], 7)),
            lambda: self.fit(X + 1, Y, checkpoint=self.folder / "shards"),
            lambda: self.fit(method=partial(optim.Adam, lr=1e308)),
        ]
        messages = []
        for attempt in attempts:
            try:
                attempt()
            except (ValueError, IndexError, ArithmeticError) as error:
                messages.append(f"{type(error).__name__}: {error}")
        return messages

    def one_bad_index(self):
        model = nn.Embedding(2, 3)
        try:
            self.fit(np.array([0, 1, 1, 99]), Y[:4], model=model, batch_size=4, shuffle=False)
        except IndexError as error:
            return str(error)

    def killed(self):
        self._failing(lambda: os.kill(os.getpid(), signal.SIGKILL), checkpoint=self.folder / "run")

    def raising(self):
        self._failing(lambda: 1 / 0)

    def raising_before_fit(self):
        1 / (self.rank - 1)
        self.fit()

    def _failing(self, failure, **options):
        self.fit(
            epochs=4, callbacks=lambda log: self.rank == 1 and len(log.loss) == 2 and failure(), **options
        )


if __name__ == "__main__":
    from mpi4py import MPI

    job = Job(Path(sys.argv[1]), MPI.COMM_WORLD)
    results = MPI.COMM_WORLD.gather({name: getattr(job, name)() for name in sys.argv[2:]})
    if results:
        (job.folder / "results").write_bytes(pickle.dumps(results))
