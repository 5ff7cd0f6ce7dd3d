"""A party's stocks of zeros, for the sums that it expects, within a bound on memory."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

from fedcomp.crypto.bfv.keys import PublicKeys
from fedcomp.crypto.bfv.layout import Layout
from fedcomp.crypto.bfv.workers import Workers
from fedcomp.crypto.bfv.zeros import ZeroStock

_MAX_STOCKS = 16


class Reserve:
    """Keeps a stock for each of the latest sums. Older ones go first when room is short."""

    def __init__(self, max_bytes: int = 2**30) -> None:
        self._max_bytes = max_bytes
        self._stocks: dict[tuple[bytes, bytes], ZeroStock] = {}
        self._lock = threading.Lock()
        self._process = os.getpid()

    def stock_for(self, layout: Layout, keys: PublicKeys, uploads: int = 1) -> ZeroStock:
        """Notes that this sum may come again. Its stock stays empty until `fill`."""
        name = (keys.key_id, layout.digest)
        with self._lock:
            stocks = self._own_stocks()
            stock = stocks.pop(name, None) or ZeroStock(layout, keys, max_bytes=self._max_bytes)
            stock.uploads = max(stock.uploads, uploads)
            stocks[name] = stock
            while len(stocks) > _MAX_STOCKS or self._full_bytes() > self._max_bytes:
                del stocks[next(iter(stocks))]
            return stock

    def fill(self, should_stop: Callable[[], bool], workers: Workers | None) -> None:
        with self._lock:
            names = list(reversed(self._own_stocks()))
        for name in names:
            stock = self._stocks.get(name)
            if stock and not stock.fill(should_stop, workers):
                return

    def clear(self) -> None:
        with self._lock:
            self._stocks.clear()

    def __len__(self) -> int:
        with self._lock:
            return sum(map(len, self._own_stocks().values()))

    def _own_stocks(self) -> dict[tuple[bytes, bytes], ZeroStock]:
        """A forked process starts with none, since its parent may use the same zeros."""
        if self._process != os.getpid():
            self._process, self._stocks = os.getpid(), {}
        return self._stocks

    def _full_bytes(self) -> int:
        return sum(stock.full_bytes for stock in self._stocks.values())
