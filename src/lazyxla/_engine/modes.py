"""The debugging modes that do something after each op. The engine keeps which are on, and the frontend obeys them."""

from dataclasses import dataclass

from lazyxla import _settings


@dataclass(frozen=True)
class RunAtOnce:
    """Eager mode: each op is a program of its own."""


@dataclass(frozen=True, eq=False)
class CompareWithCpu:
    """`check_ops`: each op also runs on the CPU. A tolerance of None follows the dtype."""

    tolerance: float | None = None


OpMode = RunAtOnce | CompareWithCpu


class OpModes:
    """The modes that are on, for the whole process."""

    def __init__(self) -> None:
        #: In the order in which they were turned on. It stays one list, so the recorder can keep a name for it.
        self.active: list[OpMode] = []
        self._unset: list[tuple[_settings.Setting[bool], OpMode]] = [
            (_settings.check_ops, CompareWithCpu()),
            (_settings.eager, RunAtOnce()),
        ]

    def turn(self, mode: OpMode, is_on: bool) -> None:
        others = [other for other in self.active if other != mode]
        self.active[:] = [*others, mode] if is_on else others

    def follow_settings(self) -> None:
        """Turns on the modes that the environment asks for. Each is turned on only once, so it can be turned off."""
        for setting, mode in list(self._unset):
            if setting.get():
                self._unset.remove((setting, mode))
                self.turn(mode, True)
