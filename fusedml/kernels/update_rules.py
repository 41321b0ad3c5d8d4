"""Each optimizer's update of a block of float32 values, as torch has it.

A rule takes the parameter, its gradient, its moments as a tuple, the step's number from 1, the learning rate and its
own constants. It returns the amount to subtract from the parameter, and the new moments.
"""

import math

import triton
import triton.language as tl


def constants_for(rule: str, hyperparameters: list[float]) -> tuple[float, ...]:
    """Worked out here in double precision: 0.999 in float32 would leave 1 - beta with four good digits."""
    if rule in ("adam", "adamw"):
        *betas, eps = hyperparameters
        return *(1 - beta for beta in betas), *(math.log(max(beta, 1e-300)) for beta in betas), eps
    if rule in ("rmsprop", "centered_rmsprop"):
        return 1 - hyperparameters[0], *hyperparameters[1:]
    return tuple(hyperparameters)


@triton.jit
def _one_minus_power(log_beta, step):
    """1 - beta**step. Near 1 the subtraction would cancel half of float32's digits, so a series takes over."""
    x = log_beta * step
    series = tl.cast(1.0, tl.float32)
    for term in tl.static_range(8, 1, -1):
        series = 1.0 + series * x * (1.0 / term)
    return tl.where(x > -0.5, -x * series, 1.0 - tl.exp(x))


@triton.jit
def _adam(grad, moments, step, lr, constants):
    """With a third moment, AMSGrad."""
    rate_1, rate_2, log_beta_1, log_beta_2, eps = constants
    mean = moments[0] + rate_1 * (grad - moments[0])
    new = mean, (1.0 - rate_2) * moments[1] + rate_2 * grad * grad
    if len(moments) == 3:
        new += (tl.maximum(moments[2], new[1], propagate_nan=tl.PropagateNan.ALL),)
    spread = tl.sqrt(new[len(moments) - 1]) * tl.rsqrt(_one_minus_power(log_beta_2, step)) + eps
    return lr / _one_minus_power(log_beta_1, step) * mean / spread, new


@triton.jit
def _sgd(grad, moments, step, lr, constants, NESTEROV: tl.constexpr):
    momentum, dampening = constants
    if len(moments) == 0:
        return lr * grad, moments
    else:
        velocity = momentum * moments[0] + tl.where(step == 1.0, 1.0, 1.0 - dampening) * grad
        return lr * (grad + momentum * velocity if NESTEROV else velocity), (velocity,)


@triton.jit
def _adagrad(grad, moments, step, lr, constants):
    lr_decay, eps = constants
    squares = moments[0] + grad * grad
    return lr / (1.0 + (step - 1.0) * lr_decay) * grad / (tl.sqrt(squares) + eps), (squares,)


@triton.jit
def _rmsprop(grad, moments, lr, constants, CENTERED: tl.constexpr):
    """The moments are the mean square, the mean if it is centered, and the velocity if it has momentum."""
    rate, eps, momentum = constants
    variance = (1.0 - rate) * moments[0] + rate * grad * grad
    new = (variance,)
    if CENTERED:
        mean = moments[1] + rate * (grad - moments[1])
        new += (mean,)
        variance -= mean * mean
    direction = grad / (tl.sqrt(variance) + eps)
    if len(moments) > len(new):
        direction += momentum * moments[len(moments) - 1]
        new += (direction,)
    return lr * direction, new


@triton.jit
def apply_rule(param, grad, moments, step, lr, weight_decay, constants, RULE: tl.constexpr):
    """Returns the new parameter and moments."""
    if RULE != "adamw":
        grad += tl.where(weight_decay == 0.0, 0.0, weight_decay * param)  # an infinite parameter stays so
    if RULE == "adam" or RULE == "adamw":
        change, moments = _adam(grad, moments, step, lr, constants)
    elif RULE == "sgd" or RULE == "nesterov":
        change, moments = _sgd(grad, moments, step, lr, constants, RULE == "nesterov")
    elif RULE == "adagrad":
        change, moments = _adagrad(grad, moments, step, lr, constants)
    else:
        change, moments = _rmsprop(grad, moments, lr, constants, RULE == "centered_rmsprop")
    if RULE == "adamw":
        change += lr * weight_decay * param
    return param - change, moments
