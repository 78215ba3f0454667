import shlex

import pytest

from computeai_hpc.errors import InputError
from computeai_hpc.spec.script_arguments import merge, replace_all


def merged(command, arguments):
    return " ".join(merge(shlex.split(command), shlex.split(arguments)))


@pytest.mark.parametrize(
    ("earlier", "typed", "expected"),
    [
        ("--lr 0.1 --epochs 3", "--lr 0.01", "--lr 0.01 --epochs 3"),
        ("--lr=0.1 --epochs=3", "--lr 0.01", "--lr=0.01 --epochs=3"),
        ("--lr 0.1 --epochs 3", "--lr=0.01", "--lr 0.01 --epochs 3"),
        ("lr=0.1 model.depth=3", "lr=0.01", "lr=0.01 model.depth=3"),
        ("lr=0.1 model.depth=3", "--lr 0.01", "lr=0.01 model.depth=3"),
        ("--lr 0.1", "lr=0.01", "--lr 0.01"),
        ("+lr=0.1", "lr=0.01", "+lr=0.01"),
        ("+lr=0.1", "++lr=0.01", "++lr=0.01"),
        ("a=1 --config-name x", "b=2", "a=1 b=2 --config-name x"),
        ("--multirun lr=1 a=2", "lr=3", "--multirun lr=3 a=2"),
        ("--set a=1 b=2", "b=3", "--set a=1 b=3"),
        ("--name x lr=1", "--name y", "--name y lr=1"),
        ("--batch_size 8", "--batch-size 16", "--batch_size 16"),
        ("--lr 0.1 --lr-decay 5", "--lr 1", "--lr 1 --lr-decay 5"),
        ("--lr 0.1", "--amp --seed 1", "--lr 0.1 --amp --seed 1"),
        ("--lr=0.1 --amp", "--seed 1", "--lr=0.1 --amp --seed=1"),
        ("--amp --lr 1", "--amp", "--amp --lr 1"),
        ("--shift -1 -b 8", "--shift -2e-3 -b 4", "--shift -2e-3 -b 4"),
        ("--flags a", "--flags=-x", "--flags=-x"),
        ("--lr 0.1 data", "--lr 0.2", "--lr 0.2 data"),
        ("--lr=0.1 data", "--lr 0.2", "--lr=0.2 data"),
        ("-a resnet18 data", "-a resnet50 data", "-a resnet50 data"),
        ("config.py --lr=1", "--lr=2", "config.py --lr=2"),
        ("--layers 64 64 --lr 1", "--layers 8 8 8", "--layers 8 8 8 --lr 1"),
        ("--layers 64", "--layers 8 8", "--layers 8 8"),
        ("--epochs 4 --lr 1 --epochs 9", "--epochs 20", "--lr 1 --epochs 20"),
        ("--tag a --tag b", "--tag c --tag d", "--tag c --tag d"),
        ("--lr 1 -- file", "--seed 2", "--lr 1 --seed 2 -- file"),
        ("", "data --lr 1", "data --lr 1"),
    ],
)
def test_an_argument_replaces_the_one_of_its_name(earlier, typed, expected):
    assert merged(f"train.py {earlier}", typed) == f"train.py {expected}"


@pytest.mark.parametrize(
    "start",
    [
        "python -u train.py",
        "torchrun --seed 1 train.py",
        "python -X dev -m pkg.train",
        "uv run train.py",
        "accelerate launch --seed 1 -m train",
        "bash run.sh",
        "bash -c 'python train.py \"$@\"' bash",
        "./trainer",
    ],
)
def test_only_the_scripts_own_arguments_change(start):
    words = shlex.split(start)
    assert merge([*words, "--seed", "2"], ["--seed", "3"]) == [*words, "--seed", "3"]


def test_all_arguments_can_be_replaced():
    assert replace_all(["python", "-u", "train.py", "a.py", "--lr", "1"], ["b.py"]) == [
        "python",
        "-u",
        "train.py",
        "b.py",
    ]
    assert replace_all(["./trainer", "-m", "net.bin"], []) == ["./trainer"]


@pytest.mark.parametrize(
    ("command", "typed", "message"),
    [
        ("train.py small.yaml --lr 1", "large.yaml", 'which argument "large.yaml" replaces'),
        ("train.py -a resnet18 data", "-a resnet50", 'which words of "-a resnet18 data" belong to -a'),
        ("train.py --layers 64 64", "--layers 8", "belong to --layers"),
        ("train.py --amp data", "--amp", "belong to --amp"),
        ("bash -c 'python train.py --lr 1'", "--lr 2", "is shell code"),
    ],
)
def test_what_is_unclear_is_refused(command, typed, message):
    with pytest.raises(InputError, match=message):
        merged(command, typed)
