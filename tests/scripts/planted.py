"""A training script with planted delays, which records what each of them really took."""

import argparse
import collections
import contextlib
import json
import os
import signal
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--loop", default="plain", choices=["plain", "lightning", "trainer"])
parser.add_argument("--epochs", type=int, default=4)
parser.add_argument("--batches", type=int, default=20, help="in each epoch, which ends with a save")
parser.add_argument("--compute", type=float, default=0.04, help="seconds of a step")
parser.add_argument("--stall", type=float, default=0, help="seconds to make a batch")
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--save", type=float, default=0, help="seconds of a save")
parser.add_argument("--slow", type=float, default=0, help="seconds more in a step of the last rank")
parser.add_argument("--slow-in", default="forward", choices=["forward", "backward", "data"])
parser.add_argument("--killed-after", type=int, help="steps of the first attempt")
args = parser.parse_args()

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
ATTEMPT = int(os.environ["COMPUTEAI_ATTEMPT"])
TRUTH = os.open(f"{os.environ['JOB_OUTPUT_DIR']}/truth-{ATTEMPT}-{RANK}.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
UNDER_WAY = []


@contextlib.contextmanager
def recorded(kind):
    """Record a span, unless it is part of another of its kind."""
    began = time.monotonic()
    UNDER_WAY.append(kind)
    yield
    UNDER_WAY.remove(kind)
    if kind not in UNDER_WAY:
        os.write(TRUTH, json.dumps({"kind": kind, "began": began, "ended": time.monotonic()}).encode() + b"\n")


def lag(place):
    if args.slow and args.slow_in == place and RANK == RANKS - 1:
        with recorded("slow"):
            time.sleep(args.slow)


def collate(samples):
    # The plain loop records its own waits, since a worker's time is not all waited for.
    with contextlib.nullcontext() if args.loop == "plain" else recorded("data"):
        time.sleep(args.stall)
        lag("data")
    return {"x": torch.stack([sample["x"] for sample in samples])}


class SlowToSave:
    def __reduce__(self):
        # The probe's own saves of a library's loop are slow too, and pass by the script's methods.
        with recorded("checkpoint"):
            time.sleep(args.save)
        return collections.OrderedDict, ()

    def __deepcopy__(self, memo):
        return self


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        # The buffers of a batch norm make the ranks meet in the forward pass too.
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 1))

    def forward(self, x):
        with recorded("step"):
            time.sleep(args.compute)
        lag("forward")
        output = self.layers(x)
        output.register_hook(lambda gradient: lag("backward"))
        return {"loss": output.square().mean()}


def make_optimizer(model):
    return torch.optim.SGD([{"params": model.parameters(), "ballast": SlowToSave()}], lr=0.01)


def make_samples(ranks):
    return [{"x": row} for row in torch.randn(2 * args.batches * ranks, 4)]


def make_loader():
    return torch.utils.data.DataLoader(make_samples(1), 2, collate_fn=collate, num_workers=args.workers)


def waited_for(loader):
    with recorded("data"):
        batches = iter(loader)
    while True:
        with recorded("data"):
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def plain():
    model = Net()
    if RANKS > 1:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = make_optimizer(model)
    resumed = os.environ.get("COMPUTEAI_RESUME_CHECKPOINT")
    first_epoch = torch.load(resumed)["epoch"] + 1 if resumed else 0
    for epoch in range(first_epoch, args.epochs):
        for number, batch in enumerate(waited_for(make_loader()), epoch * args.batches + 1):
            optimizer.zero_grad()
            model(**batch)["loss"].backward()
            optimizer.step()
            if ATTEMPT == 1 and number == args.killed_after:
                os.kill(os.getpid(), signal.SIGKILL)
        if RANK == 0:
            state = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
            with recorded("checkpoint"):
                torch.save(state, f"{os.environ['CHECKPOINT_DIR']}/epoch_{epoch}.pt")
    if RANKS > 1:
        dist.barrier()
        dist.destroy_process_group()


def lightning():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return make_optimizer(self)

    class Trainer(lightning.Trainer):
        def save_checkpoint(self, *arguments, **options):
            with recorded("checkpoint"):
                super().save_checkpoint(*arguments, **options)

    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    ranks = {"accelerator": "cpu", "devices": RANKS, "use_distributed_sampler": False}
    Trainer(max_epochs=args.epochs, **quiet, **ranks).fit(Module(), make_loader())


def trainer():
    import transformers

    class Trainer(transformers.Trainer):
        def _save_checkpoint(self, *arguments, **options):
            with recorded("checkpoint"):
                super()._save_checkpoint(*arguments, **options)

    sizes = {"num_train_epochs": args.epochs, "per_device_train_batch_size": 2}
    settings = transformers.TrainingArguments("out", use_cpu=True, save_strategy="epoch", disable_tqdm=True, **sizes)
    model = Net()
    optimizers = (make_optimizer(model), None)
    Trainer(model, settings, collate, make_samples(RANKS), optimizers=optimizers).train()


{"plain": plain, "lightning": lightning, "trainer": trainer}[args.loop]()
