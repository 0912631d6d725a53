"""One simulated job on several nodes, whose sidecars talk through their real routes, stepped by hand."""

from types import SimpleNamespace

from stallscope.peers.client import Address, PeerClient, PeerFailed
from tests.support.sidecars import SteppedSidecar


class DirectLink(PeerClient):
    def __init__(self, number, other):
        super().__init__(Address(f"node{number}", 9828), None)
        self.other, self.is_cut, self.requests = other, False, []

    def _ask(self, route, body, seconds):
        if self.is_cut:
            raise PeerFailed("cannot be reached")
        self.requests.append(route)
        content = body and body.model_dump_json()
        return self.other.http.request("POST" if body else "GET", f"/peer/{route}", content=content).content


class Node(SteppedSidecar):
    def __init__(self, job, number, journals):
        folder = job.folder / f"node{number}" / "journals"
        folder.mkdir(parents=True)
        for journal in journals:
            journal.rename(folder / journal.name)
        super().__init__(job, folder=folder)
        self.links, self.periods, self._reader.mesh.has_peers = [], {}, True

    def meet(self, nodes):
        self.links = [DirectLink(number, other) for number, other in enumerate(nodes)]
        self._reader.mesh.discovery.pollers = {
            link.address: SimpleNamespace(client=link, follow_every=lambda s, n=number: self.periods.update({n: s}))
            for number, link in enumerate(self.links)
        }

    def read(self):
        with self.jobs[0].locks():
            self.poll()

    def pull(self):
        for link in self.links:
            link.refresh()

    def compare(self):
        reading, mesh = self._reader.latest, self._reader.mesh
        mesh.adopt(mesh.comparison(reading.local.deployments, reading.rings, reading.alarmed))


def spread(job, *groups):
    """The first node also gets every process that no group names."""
    named = [process for group in groups for process in group]
    groups = [[*groups[0], *(each for each in job.processes if each not in named)], *groups[1:]]
    journals = [[job.folder / f"{each.journal.name}.journal" for each in group] for group in groups]
    nodes = [Node(job, number, group) for number, group in enumerate(journals)]
    for node in nodes:
        node.meet(nodes)
    return nodes


def settle(nodes, rounds=3):
    for _ in range(rounds):
        for action in (Node.read, Node.pull, Node.compare):
            for node in nodes:
                action(node)
    return [node.step() for node in nodes]
