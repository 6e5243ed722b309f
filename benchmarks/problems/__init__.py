"""Problems whose optimum is known, or can be computed."""

from benchmarks.problems.small import PROBLEMS, HiddenDebt, Insurance, Markowitz, PressYourLuck, Sizing

__all__ = ["PROBLEMS", "HiddenDebt", "Insurance", "Markowitz", "PressYourLuck", "Sizing"]
