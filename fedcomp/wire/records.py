"""What a namedtuple, attrs class or dataclass comes back as, since loading imports nothing."""

from __future__ import annotations

import copyreg
import functools
from typing import Any, ClassVar, Self


class _RecordClass(type):
    """Lets a stand-in class reach a simulation's worker processes, which have no name for it."""


class Record(tuple[Any, ...], metaclass=_RecordClass):
    """Acts as a namedtuple. `collections.namedtuple` itself evaluates code made from the names."""

    __slots__ = ()
    _fields: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *items: Any, **named: Any) -> Self:
        rest = cls._fields[len(items) :]
        if len(items) > len(cls._fields) or set(rest) != set(named):
            raise TypeError(f"{cls.__name__} takes the fields {', '.join(cls._fields)}.")
        return super().__new__(cls, (*items, *(named[name] for name in rest)))

    def __getattribute__(self, name: str) -> Any:
        # Fields come first, so that one called `count` or `index` hides the tuple's method.
        fields = type(self)._fields
        if name in fields and not name.startswith("__") and name not in vars(Record):
            return self[fields.index(name)]
        return super().__getattribute__(name)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, /, **changes: Any) -> Self:
        return type(self)(**(self._asdict() | changes))

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={item!r}" for name, item in self._asdict().items())
        return f"{type(self).__name__}({shown})"


@functools.lru_cache(maxsize=1024)
def record_class(name: str, fields: tuple[str, ...]) -> type:
    return _RecordClass(name, (Record,), {"__slots__": (), "_fields": fields})


def _describe(kind: Any) -> Any:
    return "Record" if kind is Record else (record_class, (kind.__name__, kind._fields))


copyreg.pickle(_RecordClass, _describe)
