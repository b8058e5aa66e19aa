"""Trains with torch.optim, and prints the settings and results as a line of JSON for each run.

    python -I torch_reference.py small > torch_golden.jsonl

The arguments are the sizes to run: small, large or both. ../torch_linux_test.go repeats
each run with package optim. Both sides compute the inputs from the same integer hash,
so only results need to be kept. The keys of the JSON are the names of the Go fields.
"""

import base64
import json
import math
import sys

import numpy
import torch

STEPS = 100
DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}

# Name, small shape, large shape, and period: the parameter has a gradient in every
# micro-batch whose number the period divides.
PARAMS = [
    ("matrix", [3, 5], [37, 1031], 1),
    ("bias", [7], [1025], 1),
    ("scalar", [], [], 2),
    ("expert", [5], [3, 17, 41], 7),
    ("frozen", [1], [255], 1000),
]
GROUPS = [dict(Params=["bias"]), dict(Params=["expert", "scalar"], LR=1e-3, WeightDecay=0.3)]


def run(name, weights="F32", grads="F32", micro=1, overflow=0, **config):
    """Describes a run. Overflow is a step whose gradient has an infinity."""
    return dict(Name=name, Weights=weights, Grads=grads, MicroBatches=micro, Overflow=overflow, Config=config)


def full(name, algorithm, scale=1, **settings):
    """Describes a run with decay, groups, a schedule and clipping."""
    common = dict(LR=2e-3, WeightDecay=0.1, Groups=GROUPS, ClipNorm=0.5, LossScale=dict(Initial=scale))
    return run(name, Algorithm=algorithm, **common, **settings) | dict(Scheduled=True)


RUNS = [
    run("AdamW/defaults", Algorithm="AdamW", LR=1e-3),
    full("AdamW/f32", "AdamW", Beta1=0.8, Beta2=0.95, Eps=1e-6, micro=3),
    full("AdamW/bf16", "AdamW", weights="BF16", grads="BF16"),
    full("AdamW/f16", "AdamW", weights="F16", grads="F16", scale=1024, micro=2, overflow=30),
    full("Adam/bf16-grads", "Adam", grads="BF16", micro=3),
    full("Adam/f16", "Adam", weights="F16", grads="F16", scale=1000, overflow=1, Beta2=0.99),
    run("Adagrad/defaults", Algorithm="Adagrad", LR=1e-2),
    full("Adagrad/bf16", "Adagrad", weights="BF16", grads="F16", scale=128, micro=2, Eps=1e-6),
    full("SGD/plain", "SGD", grads="F16", scale=256, micro=2, overflow=50),
    full("SGD/momentum", "SGD", Momentum=0.9, micro=3),
    full("SGD/nesterov", "SGD", Momentum=0.8, Nesterov=True, weights="BF16", grads="BF16"),
    run("Lion/defaults", Algorithm="Lion", LR=1e-3),
    full("Lion/bf16", "Lion", weights="BF16", grads="BF16", micro=2, Beta1=0.95, Beta2=0.98),
]


class Lion(torch.optim.Optimizer):
    """PyTorch has no Lion. This is the scalar rule of DeepSpeed's cpu_lion, written in torch."""

    def __init__(self, params, lr, betas=(0.9, 0.999), weight_decay=0):
        super().__init__(params, dict(lr=lr, betas=betas, weight_decay=weight_decay))
        self.undecided = {}

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            lr, (beta1, beta2) = group["lr"], group["betas"]
            for p in (p for p in group["params"] if p.grad is not None):
                m = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
                direction = beta1 * m + (1 - beta1) * p.grad
                # Where the two terms cancel, rounding decides the sign, and so a whole step.
                self.undecided[p] = (direction.abs() < 1e-5 * m.abs()) | self.undecided.get(p, False)
                p.mul_(1 - lr * group["weight_decay"]).sub_(torch.full_like(p, lr).copysign(direction))
                m.mul_(beta2).add_((1 - beta2) * p.grad)


def noise(stream, n):
    """Returns n numbers from -1 to 1, with 24 bits each."""
    h = (numpy.arange(n, dtype=numpy.uint32) + numpy.uint32(stream * 0x632BE5AB % 2**32)) * numpy.uint32(0x9E3779B1)
    h = (h ^ h >> 15) * numpy.uint32(0x85EBCA6B)
    h = (h ^ h >> 13) * numpy.uint32(0xC2B2AE35)
    return torch.from_numpy((h.view(numpy.int32) >> 8).astype(numpy.float32)) * 2**-23


def first_weights(index, name, n):
    """The bias starts at zero, where the least error shows. The others stay clear of zero,
    around which Adam with decay swings so that rounding errors grow without bound."""
    x = noise(index, n)
    return torch.zeros(n) if name == "bias" else x * 0.5 + torch.tensor(0.5).copysign(x)


def magnitudes(n):
    """The gradients of neighbours span 21 powers of two, so that eps matters to some."""
    return torch.tensor([2.0 ** -(i % 7 * 7 // 2) for i in range(n)])


def make_optimizer(config, params):
    options = dict(lr=config["LR"], weight_decay=config.get("WeightDecay", 0))
    for ours, theirs in ("Eps", "eps"), ("Momentum", "momentum"), ("Nesterov", "nesterov"):
        if ours in config:
            options[theirs] = config[ours]
    if "Beta2" in config:
        options["betas"] = config.get("Beta1", 0.9), config["Beta2"]
    rest, groups = dict(params), []
    for g in config.get("Groups", []):
        members = [rest.pop(name) for name in g["Params"]]
        groups.append(dict(params=members, lr=g.get("LR", config["LR"]), weight_decay=g.get("WeightDecay", 0)))
    groups.append(dict(params=list(rest.values())))
    algorithm = Lion if config["Algorithm"] == "Lion" else getattr(torch.optim, config["Algorithm"])
    return algorithm(groups, **options)


def encode(tensor):
    return base64.b64encode(tensor.detach().numpy().astype("<f4").tobytes()).decode()


def train(run, size):
    config = run["Config"]
    scale, clip = config.get("LossScale", {}).get("Initial", 1), config.get("ClipNorm", math.inf)
    specs = [dict(Name=name, Shape=dict(small=small, large=large)[size], Period=period) for name, small, large, period in PARAMS]
    # The optimizer sees F32 master weights, which start as the 16-bit ones.
    params = {
        s["Name"]: first_weights(i, s["Name"], math.prod(s["Shape"])).to(DTYPES[run["Weights"]]).float().requires_grad_()
        for i, s in enumerate(specs)
    }
    spans = {name: magnitudes(len(p)) for name, p in params.items()}
    optimizer = make_optimizer(config, params)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda i: min((i + 1) / 8, (119 - i) / 112) if run.get("Scheduled") else 1)

    norms, values, peaks = [], {}, {}
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        # Some steps are clipped and some are not, at either size.
        loudness = scale * 2.0 ** -(step % 4 * 3)
        for batch in range((step - 1) * run["MicroBatches"] + 1, step * run["MicroBatches"] + 1):
            for i, (spec, p) in enumerate(zip(specs, params.values())):
                if batch % spec["Period"] == 0:
                    grad = (noise(batch * 8 + i, len(p)) + 0.25) * spans[spec["Name"]] * loudness
                    if step == run["Overflow"] and i == 0:
                        grad[-1] = math.inf
                    p.backward(grad.to(DTYPES[run["Grads"]]).float())
        for p in params.values():
            if p.grad is not None:
                p.grad.div_(scale)
        norms.append(torch.nn.utils.clip_grad_norm_(params.values(), clip))
        if norms[-1].isfinite():
            optimizer.step()
            schedule.step()
        for name, p in params.items():
            values[name] = p.detach()
            values |= {f"{name}/{key}": x for key, x in optimizer.state[p].items() if key != "step"}
        for name, x in values.items():
            peaks[name] = x.abs().maximum(peaks.get(name, x.abs()))

    norms = torch.stack(norms)
    assert clip == math.inf or 10 < (norms > clip).sum() < 90, run["Name"]
    for name, p in params.items():
        if p in getattr(optimizer, "undecided", {}):
            peaks[name][optimizer.undecided[p]] = math.inf
    tensors = {name: dict(Values=encode(x), Peaks=encode(peaks[name])) for name, x in values.items()}
    return run | dict(Params=specs, Norms=encode(norms), Tensors=tensors)


torch.set_num_threads(1)
for size in sys.argv[1:]:
    for r in RUNS:
        print(json.dumps(train(r, size), separators=(",", ":")))
