"""Optimizers that torch lacks, and options that it lacks, straight from their formulas.

Each takes one tensor's weight, gradient and state, and returns the new weight, in float64.
"""

import numpy as np
from numpy.linalg import norm


def _adam(g, s, t, b1, b2, eps):
    s["m"] = b1 * s["m"] + (1 - b1) * g
    s["v"] = b2 * s["v"] + (1 - b2) * g**2
    return s["m"] / (1 - b1**t), np.sqrt(s["v"] / (1 - b2**t)) + eps


def SGD(p, g, s, t, lr, momentum=0, nesterov=False, weight_decay=0, **form):
    decoupled = form.get("decoupled_weight_decay")
    g = g if decoupled else g + weight_decay * p
    inside, outside = (lr, 1) if form.get("lr_in_momentum") else (1, lr)
    s["v"] = momentum * s["v"] + inside * g
    direction = inside * g + momentum * s["v"] if nesterov else s["v"]
    return p - outside * direction - (lr * weight_decay * p if decoupled else 0)


def RMSprop(p, g, s, t, lr, eps=1e-8, weight_decay=0, initial_square_avg=0, **form):
    decoupled = form.get("decoupled_weight_decay")
    g = g if decoupled else g + weight_decay * p
    s["v"] = 0.99 * (initial_square_avg if t == 1 else s["v"]) + 0.01 * g**2
    root = np.sqrt(s["v"] + eps) if form.get("eps_in_sqrt") else np.sqrt(s["v"]) + eps
    return p - lr * g / root - (lr * weight_decay * p if decoupled else 0)


def _cautious(direction, g, caution):
    mask = direction * g > 0
    return direction * mask / max(np.mean(mask), 1e-3) if caution else direction


def Adam(p, g, s, t, lr, weight_decay=0, caution=False):
    m, root = _adam(g := g + weight_decay * p, s, t, 0.9, 0.999, 1e-8)
    return p - lr * _cautious(m, g, caution) / root


def AdamW(p, g, s, t, lr, caution=False):
    return Adam(p, g, s, t, lr, caution=caution) - lr * 0.01 * p


def ADOPT(p, g, s, t, lr, betas=(0.9, 0.9999), eps=1e-6, clip_exp=0.25, weight_decay=0, **flags):
    decoupled = weight_decay * flags.get("decoupled_weight_decay", False)
    g = g + (weight_decay - decoupled) * p
    if t == 1:
        s["v"] = g**2
        return p
    limit = np.inf if clip_exp is None else (t - 1) ** clip_exp
    normed = np.clip(g / np.maximum(np.sqrt(s["v"]), eps), -limit, limit)
    s["m"] = betas[0] * s["m"] + (1 - betas[0]) * normed
    s["v"] = betas[1] * s["v"] + (1 - betas[1]) * g**2
    return p - lr * (_cautious(s["m"], g, flags.get("caution")) + decoupled * p)


def Lion(p, g, s, t, lr, betas=(0.9, 0.99), weight_decay=0, caution=False):
    c = betas[0] * s["m"] + (1 - betas[0]) * g
    s["m"] = betas[1] * s["m"] + (1 - betas[1]) * g
    return p - lr * (_cautious(np.sign(c), g, caution) + weight_decay * p)


def LAMB(p, g, s, t, lr, betas=(0.9, 0.999), eps=1e-6, weight_decay=0, trust_ratio=True):
    m, root = _adam(g, s, t, *betas, eps)
    u = m / root + weight_decay * p
    return p - lr * u * (norm(p) / norm(u) if trust_ratio and norm(p) and norm(u) else 1)


def LARS(p, g, s, t, lr, momentum=0.9, trust_coefficient=1e-3, weight_decay=0, trust_ratio=True):
    local = 1
    if trust_ratio and norm(p) and norm(g):
        local = trust_coefficient * norm(p) / (norm(g) + weight_decay * norm(p))
    s["v"] = momentum * s["v"] + lr * local * (g + weight_decay * p)
    return p - s["v"]


def AdEMAMix(p, g, s, t, lr, betas=(0.9, 0.999, 0.9999), alpha=5, eps=1e-8, weight_decay=0, **ramp):
    b1, b2, b3 = betas
    if ramp.get("t_alpha"):
        alpha = min(t * alpha / ramp["t_alpha"], alpha)
    if ramp.get("t_beta3") and t < ramp["t_beta3"]:
        a, start, end = t / ramp["t_beta3"], np.log(b1), np.log(b3)
        b3 = min(np.exp(start * end / ((1 - a) * end + a * start)), b3)
    m, root = _adam(g, s, t, b1, b2, eps)
    s["slow"] = b3 * s["slow"] + (1 - b3) * g
    return p - lr * ((m + alpha * s["slow"]) / root + weight_decay * p)


def ScheduleFreeAdamW(y, g, s, t, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, **averaging):
    if t == 1:
        s["x"] = s["z"] = y
    rate = lr * min(1, t / averaging.get("warmup_steps", 1))
    _, root = _adam(g, s, t, *betas, eps)
    s["z"] = s["z"] - rate * (g / root + weight_decay * y)
    s["top"] = max(s["top"], rate)
    weight = s["top"] ** averaging.get("weight_lr_power", 2)
    s["sum"] += weight
    s["x"] = s["x"] + weight / s["sum"] * (s["z"] - s["x"])
    return betas[0] * s["x"] + (1 - betas[0]) * s["z"]


def orthogonalize(x, ns_steps=5, ns_coefficients=(3.4445, -4.775, 2.0315), eps=1e-7):
    """By what the iteration does to each singular value, and so with no product of its own."""
    u, values, vt = np.linalg.svd(np.reshape(x, (len(x), -1)), full_matrices=False)
    values = values / max(norm(values), eps)
    for a, b, c in np.broadcast_to(ns_coefficients, (ns_steps, 3)):
        values = a * values + b * values**3 + c * values**5
    return (u * values @ vt).reshape(x.shape)


def Muon(p, g, s, t, lr, weight_decay=0.1, momentum=0.95, nesterov=True, **form):
    betas, eps = form.pop("adamw_betas", (0.9, 0.95)), form.pop("adamw_eps", 1e-8)
    scaling, stacked = form.pop("adjust_lr_fn", None), form.pop("stacked", False)
    if not form.pop("use_muon", True) or (p.ndim < 2 and scaling != "tinygrad"):
        m, root = _adam(g, s, t, *betas, eps)
        return p - lr * (weight_decay * p + m / root)
    first, *rest = p.shape[-2:] if stacked and p.ndim else p.shape or (1,)
    rows, columns = first, int(np.prod(rest))
    scales = {"match_rms_adamw": 0.2 * np.sqrt(max(rows, columns)), "tinygrad": 1}
    scale = scales.get(scaling, np.sqrt(max(1, rows / columns)))
    s["m"] = momentum * s["m"] + (1 - momentum) * g
    ahead = momentum * s["m"] + (1 - momentum) * g if nesterov else s["m"]
    direction = [orthogonalize(each, **form) for each in np.reshape(ahead, (-1, rows, columns))]
    return p - lr * (weight_decay * p + scale * np.reshape(direction, p.shape))


def Prodigy(tensors, shared, lr, betas=(0.9, 0.999), eps=1e-8, weight_decay=0, d0=1e-6, **form):
    """This one takes all tensors, each with its gradient and state, and updates them in place."""
    (b1, b2), d, t = betas, shared.get("d", d0), shared.get("t", 0) + 1
    b3, decouple = form.get("beta3", np.sqrt(b2)), form.get("decouple", True)
    rate = lr * (np.sqrt(1 - b2**t) / (1 - b1**t) if form.get("use_bias_correction") else 1)
    r = b3 * shared.get("r", 0)
    for p, g, s in tensors:
        g = g if decouple else g + weight_decay * p
        s["m"], s["v"] = b1 * s["m"] + (1 - b1) * d * g, b2 * s["v"] + (1 - b2) * (d * g) ** 2
        s["s"] = b3 * s["s"] + (1 if form.get("safeguard_warmup") else rate) * d**2 * g
        r += rate * d**2 * np.sum(g * (s.setdefault("p0", p.copy()) - p))
    estimate = form.get("d_coef", 1) * r / sum(np.abs(s["s"]).sum() for _, _, s in tensors)
    most = max(shared.get("most", d0), estimate)
    new = min(most, (max(d, estimate) if d == d0 else d) * form.get("growth_rate", np.inf))
    shared.update(d=new, t=t, r=r, most=most)
    for p, _, s in tensors:
        m = s["m"] if b1 else s["m"] * new / d
        p[...] = p - rate * d * (decouple * weight_decay * p + m / (np.sqrt(s["v"]) + new * eps))
