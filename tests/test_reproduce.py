"""The command that draws the papers' figures."""

import pytest

from benchmarks.reproduce import QUICK, Experiment
from sb3_risk.algorithms.on_policy import OnPolicyBase


@pytest.mark.parametrize(
    ("part", "figures"), [("markets", ["r2pg_figure_1", "r2pg_figure_2"]), ("lander", ["gini_figure_4"])]
)
def test_quick_mode_draws_the_figures_and_resumes_without_training(part, figures, tmp_path, capsys, monkeypatch):
    getattr(Experiment(QUICK, tmp_path, n_jobs=1), part)()
    assert sorted(path.stem for path in tmp_path.glob("*.png")) == figures
    first = capsys.readouterr().out
    assert "TamarPG" in first

    monkeypatch.setattr(OnPolicyBase, "learn", lambda *_: pytest.fail("a finished run was repeated"))
    getattr(Experiment(QUICK, tmp_path, n_jobs=1), part)()
    assert capsys.readouterr().out == first
