"""What takes the place of an attribute that could not be saved or sent."""

from __future__ import annotations

from typing import Any, NoReturn


class StandIn:
    """Any use of it raises an error that says what it was. Stored snapshots name this class."""

    __slots__ = ("_label", "_class_name", "_reason")
    _label: str
    _class_name: str
    _reason: str

    def __init__(self, label: str, class_name: str, reason: str) -> None:
        for name, value in zip(self.__slots__, (label, class_name, reason)):
            object.__setattr__(self, name, value)

    def __reduce__(self) -> Any:
        return StandIn, (self._label, self._class_name, self._reason)

    def __repr__(self) -> str:
        return f"<stand-in for the {self._class_name} that was `{self._label}`: make it again>"

    def __bool__(self) -> bool:
        """It is true, so that `if self.log: self.log.write(line)` raises, and does not lose the line."""
        return True

    def _explain(self) -> str:
        return (
            f"`{self._label}` is only a stand-in. Its {self._class_name} could not be saved or sent with "
            f"its owner: {self._reason}. Make a new one, and assign it in the stand-in's place."
        )

    def __getattr__(self, name: str) -> NoReturn:
        # Python and IPython look for optional methods under such names. For any other name an
        # AttributeError would let `hasattr` hide the loss, and a module's `__getattr__` replace the text.
        if name.startswith("_"):
            raise AttributeError(self._explain())
        raise RuntimeError(self._explain())

    def _refuse(self, *arguments: Any, **options: Any) -> NoReturn:
        raise RuntimeError(self._explain())

    __call__ = __setattr__ = __enter__ = __exit__ = _refuse
    __iter__ = __next__ = __len__ = __contains__ = __getitem__ = __setitem__ = __delitem__ = _refuse
