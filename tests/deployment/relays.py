"""What can stand between a party and the server. Each leads only to the test's own server."""

import contextlib
import queue
import socket
import socketserver
import threading
import time

_PIECE = 2**14


class _Relaying(socketserver.StreamRequestHandler):
    def handle(self):
        self.server.connections.append(self.connection)
        host, port = self.server.target.split(":")
        if self.server.answer:
            lines = list(iter(lambda: self.rfile.readline().decode().strip(), ""))
            self.server.requests.append(lines)
            if (status := self.server.answer(lines)) != 200:
                self.wfile.write(b"HTTP/1.1 %d No\r\n\r\n" % status)
                return
        with contextlib.suppress(OSError), socket.create_connection((host, int(port))) as far:
            if self.server.answer:
                self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            down = threading.Thread(
                target=self._pass_on, args=[far, self.connection, self.server.down], daemon=True
            )
            down.start()
            self._pass_on(self.connection, far, self.server.up)

    def _pass_on(self, source, target, rate):
        """Takes all that comes at once, and sends it on later, at `rate` bytes a second."""
        buffered = queue.SimpleQueue()

        def take():
            with contextlib.suppress(OSError):
                while data := source.recv(_PIECE):
                    buffered.put((time.monotonic() + self.server.delay, data))
            buffered.put(None)

        threading.Thread(target=take, daemon=True).start()
        with contextlib.suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for due, data in iter(buffered.get, None):
                time.sleep(max(0, due - time.monotonic()) + len(data) / rate)
                target.sendall(data)
            target.shutdown(socket.SHUT_RDWR)


@contextlib.contextmanager
def relay(target, *, up=1e12, down=1e12, delay=0, answer=None):
    """With `answer`, which maps a request's lines to a status, it is an HTTP CONNECT proxy."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relaying) as server:
        server.daemon_threads, server.requests, server.target = True, [], target
        server.up, server.down, server.answer, server.connections = up, down, answer, []
        server.delay = delay
        server.address = f"127.0.0.1:{server.server_address[1]}"
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()
