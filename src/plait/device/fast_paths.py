"""Switches for the fast paths of a GPU. Each is on until a self-check turns it off, for the rest of the process."""

_turned_off: set[str] = set()


def is_on(name: str) -> bool:
    return name not in _turned_off


def turn_off(name: str) -> None:
    _turned_off.add(name)
