"""A stand-in for the processes that share NCCL RAS's address. The replies were recorded from NCCL 2.28.9."""

import itertools
import socketserver
import threading
from pathlib import Path

SAMPLES = Path(__file__).parents[1] / "samples"
TEXT = (SAMPLES / "nccl-ras-status.txt").read_text()
FROZEN, OLD = object(), object()


def report_of(first_pid, second_pid):
    report = (SAMPLES / "nccl-ras-status-json.txt").read_text()
    return report.replace('"pid": 646,', f'"pid": {first_pid},').replace('"pid": 647,', f'"pid": {second_pid},')


class RasServer(socketserver.ThreadingTCPServer):
    """Each connection goes to the next of `processes`: a report, FROZEN, or OLD for an NCCL without JSON."""

    daemon_threads = True

    def __init__(self, *processes, port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.processes, self.answers = itertools.cycle(processes), threading.Event()
        self.address = "{}:{}".format(*self.server_address)
        self.answers.set()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    def handle(self):
        process, command = next(self.server.processes), self.rfile.readline()
        if process is FROZEN:
            self.rfile.read()
        elif command == b"VERBOSE STATUS\n":
            self.wfile.write(TEXT.encode())
        elif process is OLD or (command, self.rfile.readline()) != (b"SET FORMAT json\n", b"STATUS\n"):
            self.wfile.write(b"ERROR: Unknown command " + command)
        else:
            self.server.answers.wait(30)
            self.wfile.write(process.encode())
