"""The garbage collector rests while schuss traces or compiles, and only then."""

import gc
import os

import pytest

import schuss
from schuss.compiler.cache import collector_paused


def test_it_runs_again_after_a_trace_that_fails():
    with pytest.raises(schuss.TraceError):
        schuss.compile(lambda x: x.item())(schuss.ones(1))
    assert gc.isenabled()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_it_runs_in_a_child_that_is_forked_meanwhile():
    with collector_paused():
        if (child := os.fork()) == 0:
            os._exit(not gc.isenabled())
        assert not gc.isenabled()
    assert os.waitpid(child, 0)[1] == 0
