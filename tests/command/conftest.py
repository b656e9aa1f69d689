import csv
import io
import json
from typing import NamedTuple

import pytest

from schuss.command import main


class Run(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def predictions(self):
        assert self.code == 0, self.err
        return [row["prediction"] for row in csv.DictReader(io.StringIO(self.out))]


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as ended:
            main([str(argument) for argument in arguments])
        return Run(ended.value.code, *capsys.readouterr())

    return run


@pytest.fixture
def train(run):
    def train(data, *options, target="y", out="model"):
        result = run("train", data, "--target", target, "--out", out, "--json", *options)
        assert result.code == 0, result.err
        return json.loads(result.out)

    return train
