"""Reads a table or view of a SQL database. Only the site's operator names either."""

from __future__ import annotations

import datetime
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import polars as pl

from fedcomp.core.errors import FormatError, InvalidValueError, MissingExtraError
from fedcomp.core.extras import require_extra
from fedcomp.tables import limits
from fedcomp.tables.frames import typed_table
from fedcomp.tables.schema import Schema
from fedcomp.tables.series import from_values
from fedcomp.tables.spelling import level_of
from fedcomp.tables.table import Table

SQLITE_START = b"SQLite format 3\0"


def is_url(data: object) -> bool:
    return isinstance(data, str) and re.match(r"\w{2,}(\+\w+)?://", data) is not None


def without_secrets(address: str) -> str:
    """A URL less its login and options, either of which can hold a password. A path is kept."""
    if not is_url(address):
        return address
    url, mark, table = address.rpartition("#") if "#" in address else (address, "", "")
    if "@" in table:  # The # was part of the password.
        url, mark, table = address, "", ""
    kind, _, rest = url.partition("://")
    if re.search(r"\?\w+=[^@]*@[^/]*$", rest):
        rest = rest.partition("?")[0]
    return f"{kind}://{rest.rpartition('@')[2].partition('?')[0]}{mark}{table}"


@attrs.frozen(eq=False, repr=False)
class Rows:
    """Some of a table's rows. `levels` has each column's declared levels, if it is an enum."""

    origin: str
    levels: dict[str, Sequence[str] | None]
    start: int
    rows: Sequence[Sequence[Any]]

    def table(self, schema: Schema) -> Table:
        declared = list(self.levels.values())

        def read(index: int) -> pl.Series:
            values = [row[index] for row in self.rows]
            if not (levels := declared[index]) or not {*values} <= {*levels, None}:
                return from_values(values)
            spelled = {level: level_of(level) for level in levels}
            kind = pl.Enum(list(dict.fromkeys(spelled.values())))
            return pl.Series(list(map(spelled.get, values)), dtype=kind)

        places = range(self.start, self.start + len(self.rows))
        sample = (cell for row in self.rows[:200] for cell in row)
        return typed_table(self.origin, list(self.levels), places, read, sample, schema)

    def digest(self) -> int:
        """Adds up over parts, and is the same for any order of rows, which no database keeps."""
        texts = [repr(tuple(map(_comparable, row))) for row in self.rows]
        texts += [repr(self.levels)] if not self.start else []
        return sum(int.from_bytes(hashlib.sha256(text.encode()).digest()) for text in texts)


def _comparable(value: Any) -> Any:
    if isinstance(value, datetime.datetime) and value.tzinfo:
        return value.astimezone(datetime.UTC)  # The driver gives it in the session's time zone.
    return bytes(value) if isinstance(value, memoryview) else value


class Database:
    """`address` is a SQLAlchemy URL, then # and the table: postgresql://host/db#schema.table.

    With `is_file`, the path of a SQLite file stands in place of the URL.
    """

    def __init__(self, address: str, is_file: bool = False) -> None:
        require_extra("sql", "sqlalchemy", "Reading a database")
        import sqlalchemy as sa

        self.origin = address if is_file else without_secrets(address)
        url, _, self._table = address.rpartition("#")
        if "#" not in self.origin or not self._table:
            raise InvalidValueError(
                f"Name the table too, as in '{self.origin.rstrip('#')}#patients'."
            )
        try:
            place = sa.URL.create("sqlite", database=url) if is_file else sa.make_url(url)
            if place.drivername.startswith("postgresql") and "client_encoding" not in place.query:
                # From a SQL_ASCII database, the driver would give bytes.
                place = place.update_query_dict({"client_encoding": "utf8"})
            self._engine = sa.create_engine(place, poolclass=sa.NullPool)
        except ImportError as error:
            raise MissingExtraError(
                f"{self.origin} needs its database's driver, {error.name}, which is not installed."
            ) from None
        except (sa.exc.SQLAlchemyError, ValueError):
            raise InvalidValueError(f"{self.origin} is not a URL that SQLAlchemy knows.") from None
        if self._engine.name == "sqlite":
            Path(self._engine.url.database or "").stat()  # SQLite would make an empty one.

    def fetch(self, most: limits.Size) -> Iterator[Rows]:
        """Selects the whole table, so that nothing from an analyst is ever part of a query."""
        import sqlalchemy as sa

        try:
            with self._engine.connect() as connection:
                inspector = sa.inspect(connection)
                schema, _, name = self._table.rpartition(".")
                if not schema or inspector.has_table(self._table):
                    schema, name = "", self._table
                if not inspector.has_table(name, schema or None):
                    raise FormatError(f"{self.origin}: the database has no such table or view.")
                declared = inspector.get_columns(name, schema or None)
                # Untyped, as SQLite lets any column hold any text, and its faults need a row.
                columns: list[Any] = [sa.column(column["name"]) for column in declared]
                table = sa.table(name, *columns, schema=schema or None)
                one = sa.select(sa.literal(1).label("one")).select_from(table)
                enough = one.limit(most.rows + 1).subquery()
                count = connection.scalar(sa.select(sa.func.count()).select_from(enough))
                limits.require_shape(self.origin, count or 0, len(columns), most)
                levels = {item["name"]: getattr(item["type"], "enums", None) for item in declared}
                size, start = limits.PART_CELLS // 4 // max(len(columns), 1), 0
                query = sa.select(table).execution_options(stream_results=True)
                with connection.execute(query) as result:
                    for rows in [result.all()] if most is limits.WHOLE else result.partitions(size):
                        yield Rows(self.origin, levels, start, rows)
                        start += len(rows)
                if not start and most is not limits.WHOLE:
                    yield Rows(self.origin, levels, 0, [])
        except sa.exc.SQLAlchemyError as error:
            cause = str(getattr(error, "orig", None) or type(error).__name__).partition("\n")[0]
            raise FormatError(f"{self.origin} cannot be read: {cause}") from None
