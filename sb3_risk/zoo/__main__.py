"""python -m sb3_risk.zoo train|enjoy [RL Zoo's arguments]. For tuning, add --optimize to train."""

import sys


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in ("train", "enjoy"):
        sys.exit(f"usage: {__doc__}")
    try:
        from sb3_risk.zoo.launcher import launch
    except ModuleNotFoundError as error:
        sys.exit(f'The zoo needs its extra ({error}): pip install "rl_zoo3>=2.9.1" requests')
    launch(sys.argv.pop(1))


if __name__ == "__main__":
    main()
