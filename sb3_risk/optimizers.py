"""An optimizer's `step` and `zero_grad`, less the Python that torch wraps them in.

On a small network that Python takes several times as long as the arithmetic, and keeps the other thread waiting.
"""

import torch as th


def zero_grad(optimizer: th.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def step(optimizer: th.optim.Optimizer) -> None:
    """Calls the kernel of a plain fused Adam directly. Any other step, such as the first, is left to torch."""
    group = optimizer.param_groups[0]
    parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
    states = [optimizer.state.get(parameter, {}) for parameter in parameters]
    if not (states and all(states) and _is_plain_fused_adam(optimizer)):
        optimizer.step()
        return
    counts, means, squares = ([state[name] for state in states] for name in ("step", "exp_avg", "exp_avg_sq"))
    settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    settings["beta1"], settings["beta2"] = group["betas"]
    gradients = [parameter.grad for parameter in parameters]
    with th.no_grad():
        th._foreach_add_(counts, 1)
        th._fused_adam_(parameters, gradients, means, squares, [], counts, **settings)


def _is_plain_fused_adam(optimizer: th.optim.Optimizer) -> bool:
    first, *other_groups = optimizer.param_groups
    hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    if type(optimizer) is not th.optim.Adam or other_groups or hooked:
        return False
    return first["fused"] and not first["amsgrad"] and not first["weight_decay"]
