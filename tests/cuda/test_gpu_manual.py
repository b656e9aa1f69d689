from pathlib import Path


def test_the_samples_of_the_manual_run(gpu, samples_of):
    script = samples_of(Path(__file__).parents[2] / "docs" / "gpu.md")
    assert "cuda" in script
    exec(script, {"__name__": "samples"})
