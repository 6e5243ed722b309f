"""Each mechanism of the episodic learner, and the patch that takes it out."""

import math
from unittest.mock import patch

from sb3_risk.learning import advantages, endings, exploration, optimizer, settings, trust, warm_up


def _nothing(*_):
    return None


ABLATIONS = {
    "blur": patch.object(warm_up.WarmUp, "influence", lambda _, measure, pool, __: measure.influence(pool)),
    "drawing-in": patch.object(warm_up, "DRAW_IN", 0),
    "blend": patch.object(warm_up.WarmUp, "risk_share", 1),
    "short-search": patch.object(warm_up, "_need_of_search", lambda _: 1),
    "heat": patch.object(exploration, "HOTTEST", settings.COLDEST),
    "entropy-ceiling": patch.object(exploration, "COOLING_GAIN", 0),
    "sharpening": patch.object(exploration, "SHARPEST", 0),
    "noise-cap": patch.multiple(exploration, NOISE_CAP=((0, 1), (-0.5, -0.5)), NOISE_BAND=math.inf),
    "noise-rate": patch.object(exploration, "NOISE_RATE", 0),
    "noise-band": patch.object(exploration, "NOISE_BAND", math.inf),
    "lasting-noise": patch.object(settings, "NOISE_SPAN", 0),
    "rotation": patch.object(optimizer, "_follow", _nothing),
    "ordered-shapes": patch.object(optimizer.Soap, "order", _nothing),
    "twins": patch.object(advantages, "less_shared_luck", lambda _, values: values),
    "reach": patch.object(settings, "WIDEST_REACH", 1),
    "lead": patch.object(advantages, "earned_so_far", lambda buffer, *_: 0 * buffer.return_so_far),
    "doubt": patch.object(trust, "DOUBT", 1e30),
    "pool": patch("sb3_risk.objective.RECENT_EPISODES", 0),
    "divergence-hold": patch.object(settings.Settings, "hold_divergence", _nothing),
    "long-episodes": patch.object(settings, "MANY_EPISODES", 0),
    "going-back": patch.object(endings.BestWeights, "_clearly_beats", _nothing),
    "averaging": patch.object(endings.AverageWeights, "add", _nothing),
    "limit-margin": patch("sb3_risk.objective.LIMIT_MARGIN", 0),
}
