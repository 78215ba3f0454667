"""How the ranks of a job with roles find one another, in our words and in OpenPAI's."""

from computeai_hpc.runtime.channel import Peer
from computeai_hpc.spec.roles import as_variable

_LONGEST = 100_000  # Linux allows a variable 128 KB


def _joined(ports: list[int]) -> str:
    return ",".join(map(str, ports))


def _by_role(peers: list[Peer]) -> dict[str, list[Peer]]:
    found: dict[str, list[Peer]] = {}
    for peer in peers:
        found.setdefault(as_variable(peer.role), []).append(peer)
    return found


def variables(peers: list[Peer], rank: int) -> dict[str, str]:
    own, roles = peers[rank], _by_role(peers)
    found = {
        "COMPUTEAI_ROLE": own.role,
        "COMPUTEAI_ROLE_RANK": str(own.index),
        "COMPUTEAI_ROLE_SIZE": str(len(roles[as_variable(own.role)])),
    }
    found |= {f"COMPUTEAI_PORT_{as_variable(name)}": _joined(ports) for name, ports in own.ports.items()}
    for role, members in roles.items():
        found[f"COMPUTEAI_HOSTS_{role}"] = ",".join(peer.host for peer in members)
        for name in members[0].ports:
            found[f"COMPUTEAI_HOSTS_{role}_{as_variable(name)}"] = ",".join(
                f"{peer.host}:{port}" for peer in members for port in peer.ports[name]
            )
    return {name: value for name, value in found.items() if len(value) < _LONGEST}


def make_openpai_variables(peers: list[Peer], rank: int, cwd: str) -> dict[str, str]:
    own, roles = peers[rank], _by_role(peers)
    found: dict[str, object] = {
        "PAI_WORK_DIR": cwd,
        "PAI_CURRENT_TASK_ROLE_NAME": own.role,
        "PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX": own.index,
        "PAI_CURRENT_TASK_ROLE_TASK_COUNT": len(roles[as_variable(own.role)]),
        "PAI_TASK_INDEX": own.index,
        "PAI_CONTAINER_HOST_IP": own.host,
        "PAI_CURRENT_CONTAINER_IP": own.host,
        "PAI_JOB_TASK_COUNT": len(peers),
        **dict.fromkeys(("PAI_TASK_ROLE_COUNT", "PAI_JOB_TASK_ROLE_COUNT"), len(roles)),
        **dict.fromkeys(("PAI_TASK_ROLE_LIST", "PAI_JOB_TASK_ROLE_LIST"), ",".join(m[0].role for m in roles.values())),
        **dict.fromkeys(("PAI_CONTAINER_HOST_PORT", "PAI_CURRENT_CONTAINER_PORT"), _joined(own.ports.get("http", []))),
        "PAI_CONTAINER_SSH_PORT": _joined(own.ports.get("ssh", [])),
        **{f"PAI_CONTAINER_HOST_{as_variable(name)}_PORT_LIST": _joined(ports) for name, ports in own.ports.items()},
    }
    for role, members in roles.items():
        found[f"PAI_TASK_ROLE_TASK_COUNT_{role}"] = len(members)
        found[f"PAI_TASK_ROLE_{role}_HOST_LIST"] = ",".join(
            f"{p.host}:{port}" for p in members for port in p.ports.get("http", [])[:1]
        )
        for peer in members:
            found[f"PAI_HOST_IP_{role}_{peer.index}"] = peer.host
            for name, ports in peer.ports.items():
                found[f"PAI_PORT_LIST_{role}_{peer.index}_{as_variable(name)}"] = _joined(ports)
                found[f"PAI_{role}_{peer.index}_{as_variable(name)}_PORT"] = _joined(ports)
    return {name: str(value) for name, value in found.items()}
