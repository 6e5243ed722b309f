"""Risk measures: functions of the distribution of the episode return. For an objective, higher is better."""

from sb3_risk.measures.base import RiskMeasure
from sb3_risk.measures.spread import (
    Entropic,
    GiniDeviation,
    Mean,
    MeanGini,
    MeanSemideviation,
    MeanStd,
    MeanVariance,
    Semideviation,
    Sharpe,
    Std,
    Variance,
)
from sb3_risk.measures.tail import CVaR, MeanCVaR, Spectral, VaR

__all__ = [
    "CVaR",
    "Entropic",
    "GiniDeviation",
    "Mean",
    "MeanCVaR",
    "MeanGini",
    "MeanSemideviation",
    "MeanStd",
    "MeanVariance",
    "RiskMeasure",
    "Semideviation",
    "Sharpe",
    "Spectral",
    "Std",
    "VaR",
    "Variance",
]
