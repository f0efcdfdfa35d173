"""Which names stand for other jobs."""

from collections.abc import Mapping


def redirects(claims: Mapping[str, set[str]], adopted: Mapping[str, int]) -> dict[str, str]:
    """From each former name to the job that has it now.

    `claims` has the jobs that call each name their alias, and `adopted` when each job's definition
    came into force. Where jobs claim each other, as while a rename is undone, the newest stays.
    """

    def age(name: str) -> tuple[int, str]:
        return adopted.get(name, 0), name

    targets = {}
    for name in claims:
        path = [name]
        while path[-1] in claims and path.count(path[-1]) == 1:
            path.append(max(claims[path[-1]], key=age))
        target = max(path[path.index(path[-1]) :], key=age)
        if target != name:
            targets[name] = target
    return targets
