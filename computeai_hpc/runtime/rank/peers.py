"""The variables by which the ranks of a job with roles find one another: computeai's own, and OpenPAI's."""

from computeai_hpc.runtime.channel import Peer
from computeai_hpc.spec.roles import as_variable

_LONGEST_VALUE = 100_000  # Linux allows a variable 128 KB.


def _join_ports(ports: list[int]) -> str:
    return ",".join(map(str, ports))


def _group_by_role(peers: list[Peer]) -> dict[str, list[Peer]]:
    """Return the ranks of each role, under the role's name as it is spelled in a variable."""
    found: dict[str, list[Peer]] = {}
    for peer in peers:
        found.setdefault(as_variable(peer.role), []).append(peer)
    return found


def make_variables(peers: list[Peer], rank: int) -> dict[str, str]:
    """Return the variables that tell a rank its role, its ports, and where the ranks of each role are."""
    own = peers[rank]
    roles = _group_by_role(peers)
    found = {
        "COMPUTEAI_ROLE": own.role,
        "COMPUTEAI_ROLE_RANK": str(own.index),
        "COMPUTEAI_ROLE_SIZE": str(len(roles[as_variable(own.role)])),
    }
    for name, ports in own.ports.items():
        found[f"COMPUTEAI_PORT_{as_variable(name)}"] = _join_ports(ports)
    for role, members in roles.items():
        found[f"COMPUTEAI_HOSTS_{role}"] = ",".join(peer.host for peer in members)
        for name in members[0].ports:
            addresses = [f"{peer.host}:{port}" for peer in members for port in peer.ports[name]]
            found[f"COMPUTEAI_HOSTS_{role}_{as_variable(name)}"] = ",".join(addresses)
    return {name: value for name, value in found.items() if len(value) < _LONGEST_VALUE}


def make_openpai_variables(peers: list[Peer], rank: int, cwd: str) -> dict[str, str]:
    """Return the variables that OpenPAI gives a task. Several have an old and a new name."""
    own = peers[rank]
    roles = _group_by_role(peers)
    role_names = ",".join(members[0].role for members in roles.values())
    http_ports = _join_ports(own.ports.get("http", []))
    found = {
        "PAI_WORK_DIR": cwd,
        "PAI_CURRENT_TASK_ROLE_NAME": own.role,
        "PAI_CURRENT_TASK_ROLE_CURRENT_TASK_INDEX": str(own.index),
        "PAI_CURRENT_TASK_ROLE_TASK_COUNT": str(len(roles[as_variable(own.role)])),
        "PAI_TASK_INDEX": str(own.index),
        "PAI_CONTAINER_HOST_IP": own.host,
        "PAI_CURRENT_CONTAINER_IP": own.host,
        "PAI_JOB_TASK_COUNT": str(len(peers)),
        "PAI_TASK_ROLE_COUNT": str(len(roles)),
        "PAI_JOB_TASK_ROLE_COUNT": str(len(roles)),
        "PAI_TASK_ROLE_LIST": role_names,
        "PAI_JOB_TASK_ROLE_LIST": role_names,
        "PAI_CONTAINER_HOST_PORT": http_ports,
        "PAI_CURRENT_CONTAINER_PORT": http_ports,
        "PAI_CONTAINER_SSH_PORT": _join_ports(own.ports.get("ssh", [])),
    }
    for name, ports in own.ports.items():
        found[f"PAI_CONTAINER_HOST_{as_variable(name)}_PORT_LIST"] = _join_ports(ports)
    for role, members in roles.items():
        found |= _describe_role_for_openpai(role, members)
    return found


def _describe_role_for_openpai(role: str, members: list[Peer]) -> dict[str, str]:
    addresses = [f"{peer.host}:{peer.ports['http'][0]}" for peer in members if peer.ports.get("http")]
    found = {
        f"PAI_TASK_ROLE_TASK_COUNT_{role}": str(len(members)),
        f"PAI_TASK_ROLE_{role}_HOST_LIST": ",".join(addresses),
    }
    for peer in members:
        found[f"PAI_HOST_IP_{role}_{peer.index}"] = peer.host
        for name, ports in peer.ports.items():
            found[f"PAI_PORT_LIST_{role}_{peer.index}_{as_variable(name)}"] = _join_ports(ports)
            found[f"PAI_{role}_{peer.index}_{as_variable(name)}_PORT"] = _join_ports(ports)
    return found
