"""Price histories from files as people save them."""

from sb3_risk_envs.prices.table import check_prices, load_prices

__all__ = ["check_prices", "load_prices"]
