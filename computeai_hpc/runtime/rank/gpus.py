"""Read what the job's own GPUs on this node are doing. nvidia-smi knows NVIDIA's, and sysfs knows AMD's."""

import os
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec

from computeai_hpc.common import files, log
from computeai_hpc.common.units import MEGABYTE
from computeai_hpc.runtime.channel import Launch
from computeai_hpc.runtime.rank import processes
from computeai_hpc.storage.workspace.samples import GpuSample

_FIELDS = "index,uuid,utilization.gpu,memory.used,memory.total,name"
_QUERY = ["nvidia-smi", f"--query-gpu={_FIELDS}", "--format=csv,noheader,nounits"]
_NVIDIA_LISTS = ("CUDA_VISIBLE_DEVICES",)
_AMD_LISTS = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES")
MIG = "MIG-"


class Card(NamedTuple):
    """A GPU that the driver shows to this process, with the names that a list of visible devices may give it."""

    number: str
    uuid: str
    sample: GpuSample


class GpuReader:
    """Knows which of a node's GPUs are the job's, and reads them."""

    def __init__(self, environs: Sequence[Mapping[str, str]], told: Mapping[str, str], count: int = 0) -> None:
        """Take the variables of the node's launchers, those that the job adds, and the GPUs that it asked for."""
        self._is_in_slurm = "SLURM_JOB_ID" in environs[0]
        self._count = count
        # Slurm's list is the allocation. A job that narrows the list still holds the other GPUs.
        if self._is_in_slurm:
            self._environs = [{**told, **environ} for environ in environs]
        else:
            self._environs = [{**environ, **told} for environ in environs]

    def read(self) -> list[GpuSample]:
        nvidia_names = self._list_names(_NVIDIA_LISTS)
        amd_names = self._list_names(_AMD_LISTS)
        found = []
        if nvidia_names != []:
            found = select(_ask_nvidia(), nvidia_names)
        if not found and amd_names != []:
            found = select(list_amd_cards(Path("/")), amd_names)
        if self._count and not self._is_in_slurm:
            return take_first(found, self._count)
        return found

    def _list_names(self, variables: Sequence[str]) -> list[str] | None:
        """Return the GPUs that any launcher may use, by the first variable that is set. None stands for all."""
        for variable in variables:
            lists = [environ[variable] for environ in self._environs if variable in environ]
            if lists:
                names = (name.strip() for text in lists for name in text.split(","))
                return list(dict.fromkeys(filter(None, names)))
        # Slurm sets a list for every job that has GPUs.
        return [] if self._is_in_slurm else None


def take_first(gpus: list[GpuSample], count: int) -> list[GpuSample]:
    """Return the GPUs of a job on a workstation. Nothing hands those out, and most scripts take the first ones."""
    is_other_busy = any(gpu.percent for gpu in gpus[count:])
    return [msgspec.structs.replace(gpu, is_other_busy=is_other_busy) for gpu in gpus[:count]]


def make_reader(launch: Launch, node: int) -> GpuReader:
    """Return the reader for all ranks on this launcher's node, which need not see the same GPUs."""
    ranks = [rank for rank, (place, _) in enumerate(launch.places) if place == node]
    environs = [processes.read_variables(launch.places[rank][1]) or os.environ for rank in ranks]
    return GpuReader(environs, launch.variables, sum(map(launch.count_gpus, ranks)))


def select(cards: list[Card], names: list[str] | None) -> list[GpuSample]:
    """Return each GPU that these names stand for once, numbered from 0."""
    if not cards:
        return []
    if names is None or _is_confined(cards, names):
        chosen = [card.sample for card in cards]
    else:
        chosen = [sample for name in names for sample in _find(cards, name)]
    unique = {sample.id: sample for sample in chosen}
    return [msgspec.structs.replace(sample, index=index) for index, sample in enumerate(unique.values())]


def _is_confined(cards: list[Card], names: list[str]) -> bool:
    """Return whether the driver shows only the job's GPUs. It then numbers them anew, and Slurm may not."""
    return len(cards) <= len(names) and all(map(str.isdecimal, names))


def _find(cards: list[Card], name: str) -> list[GpuSample]:
    if name.startswith(MIG):
        # nvidia-smi has no figure for a slice's use, and the whole card's memory includes other jobs'.
        return [GpuSample(id=name, index=0, name="MIG slice")]
    if name.startswith("GPU-"):
        # A UUID may be cut short, as long as it fits only one card.
        fitting = [card.sample for card in cards if card.uuid.lower().startswith(name.lower())]
        return fitting if len(fitting) == 1 else []
    return [card.sample for card in cards if card.number == name]


def _ask_nvidia() -> list[Card]:
    try:
        table = subprocess.check_output(
            _QUERY, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, text=True, errors="replace", timeout=20
        )
    except (FileNotFoundError, PermissionError, subprocess.CalledProcessError):
        return []  # The node has no NVIDIA driver.
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("nvidia-smi gave no answer.", error=error)
        return []
    return parse_nvidia_cards(table)


def parse_nvidia_cards(table: str) -> list[Card]:
    """Read nvidia-smi's answer, where a field may be "[N/A]" and a line may be a warning."""
    cards = []
    for line in table.splitlines():
        fields = [field.strip() for field in line.split(",", 5)]
        if len(fields) < 4 or not fields[0].isdecimal():
            continue
        number, uuid, percent, used, total, name = [*fields, "", ""][:6]
        sample = GpuSample(
            id=uuid if uuid.startswith("GPU-") else number,
            index=0,
            name="" if name.startswith("[") else name,
            percent=_parse_number(percent),
            memory=_parse_number(used, MEGABYTE),
            capacity=_parse_number(total, MEGABYTE),
        )
        cards.append(Card(number, uuid, sample))
    return cards


def _parse_number(text: str, unit: int = 1) -> int | None:
    return int(text) * unit if text.isdecimal() else None


def list_amd_cards(root: Path) -> list[Card]:
    """Return AMD's GPUs as ROCm numbers them: in the order of the topology, without those that are out of reach."""
    topology = root / "sys/class/kfd/kfd/topology/nodes"
    cards: list[Card] = []
    for node in sorted(filter(str.isdecimal, files.names_in(topology)), key=int):
        # The kernel refuses this file for a GPU that the job's cgroup leaves out.
        lines = _read_text(topology / node / "properties").splitlines()
        properties = {name: value for name, _, value in (line.partition(" ") for line in lines)}
        is_gpu = properties.get("simd_count", "0") != "0"
        render = f"renderD{properties.get('drm_render_minor')}"
        if not is_gpu or not os.access(root / "dev/dri" / render, os.R_OK | os.W_OK):
            continue
        uuid = f"GPU-{_parse_number(properties.get('unique_id', '')) or 0:016x}"
        cards.append(Card(str(len(cards)), uuid, _read_amd_card(root / "sys/class/drm" / render / "device")))
    return cards


def _read_amd_card(device: Path) -> GpuSample:
    return GpuSample(
        id=device.resolve().name,
        index=0,
        name=_read_text(device / "product_name") or "AMD",
        percent=_parse_number(_read_text(device / "gpu_busy_percent")),
        memory=_parse_number(_read_text(device / "mem_info_vram_used")),
        capacity=_parse_number(_read_text(device / "mem_info_vram_total")),
    )


def _read_text(path: Path) -> str:
    with suppress(OSError):  # Not every card has every file, and a sleeping card may refuse to answer.
        return path.read_text(errors="replace").strip()
    return ""
