"""Train the named models in turn. Each is saved, answers some new inputs, and then trains on without being saved."""

import argparse
import copy
import enum
import os
import sys
import weakref

import numpy
import torch
from torch import nn
from torch.nn import functional

MEAN = torch.tensor([0.5, -0.5, 2.0, 0.0])
ROWS = torch.randn(8, 4)
LABELS = torch.arange(8) % 3
TOKENS = torch.randint(11, (4, 12))
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def run(name, model, loss, state=None, answer=None, inputs=None, parameters=None):
    optimizer = torch.optim.SGD(parameters or model.parameters(), lr=0.1)

    def train():
        model.train()
        for _ in range(3):
            optimizer.zero_grad()
            loss().backward()
            optimizer.step()

    train()
    torch.save(state() if state else model.state_dict(), f"{name}.pt")
    model.eval()
    inputs = inputs or [torch.randn(6, 4)]
    with torch.no_grad():
        answers = (answer or model)(*inputs)
    numpy.savez(f"{name}.npz", *inputs, answer=answers.float())
    train()


def make_net(width):
    """Models of one shape would share one export, so each case has its own width."""
    return nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Dropout(0.3), nn.Linear(width, 3))


def classify(model):
    return lambda: functional.cross_entropy(model(ROWS), LABELS)


@case
def plain():
    model = make_net(5)
    run("plain", model, classify(model), lambda: {"args": argparse.Namespace(lr=1), "net": model.state_dict()})


@case
def whole():
    model = make_net(6)
    run("whole", model, classify(model), lambda: model)


@case
def copied():
    model = make_net(7)
    run("copied", model, classify(model), lambda: {"best": copy.deepcopy(model.state_dict())})


@case
def averaged():
    model = make_net(8)
    average = copy.deepcopy(model).eval()

    def loss():
        with torch.no_grad():
            taught = average(ROWS)
        return functional.mse_loss(model(ROWS), taught)

    run("averaged", model, loss, lambda: {"ema": average.state_dict(), "model": model.state_dict()})


@case
def compiled():
    model = torch.compile(make_net(9), backend="eager")
    run("compiled", model, classify(model))


@case
def compiled_in_place():
    model = make_net(22)
    model.compile(backend="eager")
    run("compiled_in_place", model, classify(model))


@case
def compiled_step():
    model = make_net(23)
    run("compiled_step", model, torch.compile(classify(model), backend="eager", fullgraph=True), answer=lambda x: x)


@case
def broken_step():
    model = make_net(24)

    def loss():
        torch._dynamo.graph_break()
        return sum(classify(model)() for _ in range(2))

    run("broken_step", model, torch.compile(loss, backend="eager"), answer=lambda x: x)


@case
def parallel():
    model = nn.DataParallel(make_net(10))
    run("parallel", model, classify(model))


@case
def autocast():
    model = make_net(11)
    run("autocast", model, torch.autocast("cpu")(classify(model)))


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.criterion = nn.CrossEntropyLoss(weight=torch.ones(3))

    def forward(self, rows, wanted):
        return self.criterion(self.net(rows), wanted)


@case
def only_loss():
    model = WithLoss(make_net(12))
    run("only_loss", model, lambda: model(ROWS, LABELS), model.net.state_dict, model.net)


@case
def wrapped_within():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    net = make_net(28)
    model = WithLoss(torch.compile(nn.parallel.DistributedDataParallel(net), backend="eager"))
    run("wrapped_within", model, lambda: model(ROWS, LABELS), net.state_dict, net)
    torch.distributed.destroy_process_group()


class WithLogits(WithLoss):
    def forward(self, wanted, rows):
        logits = self.net(rows - MEAN).view(len(wanted), 3)
        return {"loss": self.criterion(logits, wanted), "logits": logits}


@case
def with_logits():
    model = WithLogits(make_net(13))
    run("with_logits", model, lambda: model(LABELS, ROWS)["loss"], answer=lambda rows: model.net(rows - MEAN))


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 6)
        self.recurrent = nn.LSTM(6, 6, batch_first=True)
        self.head = nn.Linear(6, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", torch.ones(12, 12).tril(), persistent=False)

    def forward(self, tokens, targets=None):
        length = tokens.shape[1]
        assert length <= 12
        logits = self.head(self.mask[:length, :length] @ self.recurrent(self.embedding(tokens))[0])
        return logits, None if targets is None else functional.cross_entropy(logits.transpose(1, 2), targets)


@case
def tokens():
    model = Language()
    given = [torch.randint(11, (3, 9))]
    run("tokens", model, lambda: model(TOKENS, TOKENS)[1], answer=lambda rows: model(rows)[0], inputs=given)


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 8)
        self.encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1)
        self.mask = None

    def forward(self, tokens):
        if self.mask is None or len(self.mask) != tokens.shape[1]:
            self.mask = torch.ones(tokens.shape[1], tokens.shape[1]).tril().log()
        return self.encoder(self.embedding(tokens), self.mask)


@case
def causal():
    model = Causal()
    run("causal", model, lambda: model(TOKENS)[..., 0].mean(), inputs=[torch.randint(11, (3, 9))])


class Scaled(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = make_net(width)
        self.scale = 1.0

    def forward(self, rows):
        return self.net(rows * self.scale)


@case
def by_name():
    model = Scaled(14)
    model.scale = 3.0
    run("by_name", model, lambda: functional.cross_entropy(model.forward(ROWS), LABELS))
    if hasattr(torch.jit, "script"):
        torch.jit.script(model)


@case
def annealed():
    model = Scaled(15)

    def loss():
        model.scale *= 0.5
        return classify(model)()

    run("annealed", model, loss)


@case
def partial():
    model = make_net(16)
    run("partial", model, classify(model), lambda: dict(model.named_parameters()))


@case
def adversarial():
    maker, judge = nn.Linear(4, 17), nn.Linear(17, 1)

    def state():
        return {"maker": maker.state_dict(), "judge": judge.state_dict()}

    both = [*maker.parameters(), *judge.parameters()]
    run("adversarial", maker, lambda: judge(maker(ROWS)).mean(), state, parameters=both)


@case
def loose():
    model = make_net(25)
    head = nn.Parameter(torch.ones(3, 3))

    def state():
        return {"net": model.state_dict(), "head": head}

    run("loose", model, lambda: (model(ROWS) @ head).mean(), state, parameters=[*model.parameters(), head])


@case
def beheaded():
    model = make_net(26)
    run("beheaded", model, classify(model))
    model[4] = nn.Identity()


class Conditional(Scaled):
    def forward(self, rows, labels=None):
        return self.net(rows if labels is None else rows + labels[:, None])


@case
def conditional():
    model = Conditional(27)
    run("conditional", model, lambda: model(ROWS, LABELS).square().mean(), inputs=[torch.randn(6, 4), LABELS[:6]])


@case
def dropped():
    def train():
        model = nn.Sequential(nn.Linear(4, 2**20), nn.Linear(2**20, 3))
        run("dropped", model, classify(model))
        return weakref.ref(model)

    earlier = train()
    make_net(1)
    assert earlier() is None


@case
def rebuilt():
    def build():
        return nn.Sequential(nn.Linear(4, 2100), nn.Linear(2100, 2100), nn.Tanh(), nn.Linear(2100, 3), nn.Tanh())

    def train():
        model = build()
        run("rebuilt", model, classify(model))
        for _ in range(300):  # The probe has long stopped looking at calls when a real training ends.
            model(ROWS[:1])
        return weakref.ref(model)

    global tested  # It lasts until the script's end.
    earlier = train()
    tested = build()
    assert earlier() is None
    tested.load_state_dict(torch.load("rebuilt.pt", weights_only=True))
    with torch.no_grad():
        tested.eval()(ROWS)


class Branching(Scaled):
    def forward(self, rows):
        return self.net(rows if rows.sum() > 0 else -rows)


@case
def branching():
    model = Branching(18)
    run("branching", model, classify(model))


class BySize(Scaled):
    def forward(self, rows):
        return self.net(rows if rows.shape[0] != 11 else -rows)


@case
def by_size():
    model = BySize(19)
    run("by_size", model, classify(model))


class Crashing(Scaled):
    def forward(self, rows):
        if os.getpid() != PID:
            print("in the child", flush=True)
            os.abort()
        return self.net(rows)


@case
def crashing():
    model = Crashing(20)
    run("crashing", model, classify(model))


@case
def activations():
    for name, activation in (("activations", nn.Tanh()), ("other", nn.ReLU())):
        model = nn.Sequential(nn.Linear(4, 21), activation, nn.Linear(21, 3))
        run(name, model, classify(model))


class Configured(nn.Module):
    def __init__(self, width, options, finish=torch.sigmoid, power=1):
        super().__init__()
        self.net = make_net(width)
        self.options = options
        self.finish = finish
        self._power = power

    def forward(self, rows):
        return self.finish(self.net(rows) * self.options.scale) ** self._power * Sign.MINUS


class Sign(enum.IntEnum):
    MINUS = -1


@case
def searched():
    """Each of these differs from the first in one thing that no checkpoint has."""
    once, twice = argparse.Namespace(scale=1), argparse.Namespace(scale=2)
    trials = {
        "searched": Configured(28, once, lambda rows: rows.tanh()),
        "by_option": Configured(28, twice, lambda rows: rows.tanh()),
        "by_function": Configured(28, once, lambda rows: rows.sin()),
        "by_private_value": Configured(28, once, lambda rows: rows.tanh(), power=2),
    }
    for name, model in trials.items():
        run(name, model, classify(model))


@case
def changed_option():
    model = Configured(29, argparse.Namespace(scale=1))
    run("changed_option", model, classify(model))
    model.options.scale = 2


@case
def changed_hydra():
    from omegaconf import OmegaConf

    model = Configured(41, OmegaConf.create({"scale": 1}))
    run("changed_hydra", model, classify(model))
    model.options.scale = 2


@case
def with_hydra():
    from omegaconf import OmegaConf

    for scale in (1, 2):
        model = Configured(42, OmegaConf.create({"scale": scale}))
        run("with_hydra" if scale == 1 else "with_hydra_too", model, classify(model))


class Finish(enum.Enum):
    TANH = "tanh"
    SIGMOID = "sigmoid"


class Finished(Scaled):
    finish = Finish.TANH

    def forward(self, rows):
        return self.net(rows).tanh() if self.finish is Finish.TANH else self.net(rows).sigmoid()


@case
def with_members():
    for finish in Finish:
        model = Finished(43)
        model.finish = finish
        run("with_members" if finish is Finish.TANH else "with_members_too", model, classify(model))


def warm(rows):
    return rows / TEMPERATURE


class Warmed(Scaled):
    def forward(self, rows):
        return warm(self.net(rows))


@case
def changed_global():
    global TEMPERATURE
    TEMPERATURE = 1
    model = Warmed(30)
    run("changed_global", model, classify(model))
    TEMPERATURE = 2


@case
def ablated():
    model = make_net(31)
    run("ablated", model, classify(model))
    model[2].register_forward_hook(lambda module, given, result: result * 0)


class WithOptions(Scaled):
    def forward(self, rows, normalise=False, module=None):
        return self.net(functional.normalize(rows) if normalise else rows)


@case
def with_option():
    model = WithOptions(32)
    run("with_option", model, lambda: model(ROWS, normalise=True).mean())


@case
def idle_option():
    model = WithOptions(33)
    run("idle_option", model, lambda: model(ROWS, module="any").mean())


class WithMode(Scaled):
    def forward(self, rows, mode):
        return self.net(rows) if mode == "train" else self.net(rows).softmax(1)


@case
def with_mode():
    model = WithMode(34)
    run("with_mode", model, lambda: model(ROWS, "train").mean(), answer=lambda rows: model(rows, "test"))


@case
def rewritten():
    model = torch.fx.symbolic_trace(nn.Sequential(Scaled(35)))
    run("rewritten", model, classify(model))


@case
def mapped():
    model = nn.Linear(4, 36)
    torch.func.vmap(model)(ROWS)
    run("mapped", model, classify(model))


@case
def sent():
    import cloudpickle

    model = Scaled(37)
    answers = model.eval().forward(ROWS)
    assert cloudpickle.loads(cloudpickle.dumps(model))(ROWS).equal(answers)
    run("sent", model, classify(model))


if __name__ == "__main__":
    PID = os.getpid()
    for name in sys.argv[1:]:
        CASES[name]()
