import io
import json
import os
import sys
import types
import zipfile
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch as th
from stable_baselines3 import PPO

from sb3_risk import R2PG, SCPG, Limit, RiskPPO
from sb3_risk.measures import CVaR, MeanVariance, RiskMeasure, Spectral, Std
from tests.helpers import every_algorithm, every_episodic, small, weights

RELEASED = Path(__file__).parent / "saved_models"
OBSERVATIONS = np.linspace(-1, 1, 12, dtype=np.float32).reshape(2, 6)


@every_algorithm
def test_a_reloaded_model_acts_identically(algorithm):
    model, file = small(algorithm, "Hedging-v0").learn(300), io.BytesIO()
    model.save(file)
    file.seek(0)
    actions = [each.predict(OBSERVATIONS, deterministic=True)[0] for each in (model, algorithm.load(file))]
    np.testing.assert_array_equal(*actions)


@every_episodic
@pytest.mark.parametrize("env_id", ["AmericanOption-v0", "Hedging-v0"])
@pytest.mark.filterwarnings("ignore:The limit")
def test_resuming_from_a_file_equals_carrying_on(algorithm, env_id, tmp_path):
    settings = {"limits": [Limit(Std(), at_most=0.01)]} if algorithm is RiskPPO else {}
    model = small(algorithm, env_id, seed=None, **settings).learn(500)
    model.save(tmp_path / "model")
    resumed = algorithm.load(tmp_path / "model", env_id)
    for each in (model, resumed):
        each.learn(500, reset_num_timesteps=False)
    assert th.equal(weights(model), weights(resumed))


@every_algorithm
@pytest.mark.parametrize("release", sorted(RELEASED.iterdir()), ids=lambda path: path.name)
@pytest.mark.filterwarnings("ignore:The limit")
def test_released_files_open_whole(algorithm, release):
    """Never regenerate these files. A new format gets a new folder."""
    expected = json.loads((release / "expected.json").read_text())[algorithm.__name__]
    model = algorithm.load(release / algorithm.__name__, "Hedging-v0")
    np.testing.assert_allclose(model.predict(OBSERVATIONS, deterministic=True)[0], expected["actions"], atol=1e-5)
    assert {name: repr(getattr(model, name)) for name in expected["state"]} == expected["state"]
    before = weights(model)
    assert not th.equal(weights(model.learn(64, reset_num_timesteps=False)), before)


@every_episodic
def test_our_own_state_is_json(algorithm, tmp_path):
    small(algorithm, "Hedging-v0").learn(300).save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive:
        data, manifest = (json.loads(archive.read(name)) for name in ("data", "sb3_risk.json"))
    pickled = {name for name, value in data.items() if isinstance(value, dict) and ":serialized:" in value}
    sb3s_own = {"observation_space", "action_space", "ep_info_buffer", "ep_success_buffer"}
    assert pickled == sb3s_own | {"policy_class", "policy_defaults"}
    assert manifest["format"] == 1
    assert "pickle" not in json.dumps(manifest)


def test_a_crash_during_save_keeps_the_earlier_file(tmp_path, monkeypatch):
    model = small(R2PG, "Portfolio-v0")
    model.save(tmp_path / "model")
    before = (tmp_path / "model.zip").read_bytes()
    monkeypatch.setattr(os, "fsync", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.learn(1).save(tmp_path / "model")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def test_wrong_files_and_overrides(tmp_path):
    small(R2PG, "Portfolio-v0").save(tmp_path / "r2pg")
    PPO("MlpPolicy", "Portfolio-v0").save(tmp_path / "ppo")
    (tmp_path / "cut.zip").write_bytes((tmp_path / "r2pg.zip").read_bytes()[:-100])
    for algorithm, name, cause in [
        (SCPG, "r2pg", "holds a R2PG"),
        (R2PG, "ppo", "from_model"),
        (R2PG, "cut", "truncated"),
    ]:
        with pytest.raises(ValueError, match=cause):
            algorithm.load(tmp_path / name)
    with pytest.raises(TypeError, match="gama"):
        R2PG.load(tmp_path / "r2pg", gama=3)
    with pytest.raises(ValueError, match="gamma"):
        R2PG.load(tmp_path / "r2pg", gamma=3)
    assert R2PG.load(tmp_path / "r2pg", risk_aversion=3).risk == MeanVariance(3)


def test_a_custom_measure_comes_back_or_is_an_error(tmp_path, monkeypatch):
    small(RiskPPO, "Portfolio-v0", risk=Spectral(lambda p: p**0.5)).save(tmp_path / "lambda")
    assert RiskPPO.load(tmp_path / "lambda").risk([0, 1]) == pytest.approx(1 - 0.5**0.5)

    module = types.ModuleType("gone")
    module.Mine = type("Mine", (RiskMeasure,), {"evaluate": lambda self, r, w: w @ r, "__module__": "gone"})
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "gone", module)
        small(RiskPPO, "Portfolio-v0", risk=module.Mine()).save(tmp_path / "mine")
    with pytest.raises(ValueError, match="custom measure Mine"):
        RiskPPO.load(tmp_path / "mine")
    assert RiskPPO.load(tmp_path / "mine", risk=CVaR(0.5)).risk == CVaR(0.5)


def test_set_parameters_unpickles_nothing(tmp_path, monkeypatch):
    model = small(RiskPPO, "Hedging-v0").learn(300)
    model.save(tmp_path / "model")
    fresh = small(RiskPPO, "Hedging-v0", seed=1)
    monkeypatch.setattr(cloudpickle, "loads", lambda _: pytest.fail("unpickled"))
    fresh.set_parameters(str(tmp_path / "model.zip"))
    np.testing.assert_array_equal(*(each.predict(OBSERVATIONS, deterministic=True)[0] for each in (model, fresh)))
