"""Read and extend Slurm's --constraint, which names the features that a job's nodes must have. Pure."""

import re

from computeai_hpc.cluster.schedulers.slurm.discovery import NodeKind

_FEATURE = r"[\w.:-]+"


def add_features(constraint: str | None, features: str | None) -> str | None:
    """Return a constraint that also requires `features`, unless the constraint names them already."""
    if not features or features in re.findall(_FEATURE, constraint or ""):
        return constraint
    if not constraint:
        return features
    return f"{_bracket(constraint)}&{_bracket(features)}"


def add_one_of(constraint: str | None, features: list[str], for_all_nodes: bool) -> str | None:
    """Return a constraint that also requires one of `features`. With `for_all_nodes`, all nodes have the same one."""
    either = "|".join(features)
    if not for_all_nodes:
        return add_features(constraint, either)
    if not constraint:
        return f"[{either}]"
    return f"{_bracket(constraint)}&[{either}]"


def may_extend(constraint: str | None) -> bool:
    """Return whether a constraint is plain enough to keep its meaning when alternatives are added."""
    return not constraint or bool(_parse(constraint))


def is_one_feature(text: str | None) -> bool:
    return re.fullmatch(_FEATURE, text or "") is not None


def is_met(kind: NodeKind, constraint: str) -> bool:
    """Return whether these nodes certainly meet a constraint."""
    terms = _parse(constraint)
    return bool(terms) and _meets(kind, terms)


def _bracket(term: str) -> str:
    if "|" in term and "(" not in term:
        return f"({term})"
    return term


def filter_kinds(kinds: list[NodeKind], constraint: str | None, all_kinds: list[NodeKind]) -> list[NodeKind]:
    """Return those of `kinds` that meet a constraint, as far as that can be judged."""
    if not constraint:
        return kinds
    terms = _parse(constraint)
    # Where no node has the features, a submit filter may read them, or Slurm will refuse them in its own words.
    if not any(_meets(kind, terms) for kind in all_kinds):
        return kinds
    return [kind for kind in kinds if _meets(kind, terms)]


def _parse(constraint: str) -> list[set[str]]:
    """Return the alternatives of each term of a|b, a&b or (a|b)&c. Any other form is left to Slurm, as no terms."""
    if re.fullmatch(rf"{_FEATURE}(\|{_FEATURE})+", constraint):
        constraint = f"({constraint})"
    terms = re.split("[&,]", constraint)
    if not all(re.fullmatch(rf"{_FEATURE}|\({_FEATURE}(\|{_FEATURE})*\)", term) for term in terms):
        return []
    return [set(term.strip("()").split("|")) for term in terms]


def _meets(kind: NodeKind, terms: list[set[str]]) -> bool:
    return all(alternatives.intersection(kind.features) for alternatives in terms)
