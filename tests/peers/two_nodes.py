"""Two network namespaces, each with a rank and a sidecar. The ranks have one link, and the sidecars another."""

from tests.support import miniature
from tests.support.namespaces import Namespace, SidecarOnNode

TOKEN = "between-peers"


def start(stack, folder, healthy_steps):
    # The second node's monotonic clock is a day ahead.
    clocks = [(), ("--time", "--monotonic", "86400")]
    nodes = [stack.enter_context(Namespace(folder / "log", "--net", *clock)) for clock in clocks]
    nodes[0].run(
        "; ".join(f"ip link add {n} type veth peer name {n} netns {nodes[1].pid}" for n in ("ranks", "sidecars"))
    )
    sidecars = []
    for number, node in enumerate(nodes, 1):
        node.run(f"ip addr add 10.0.1.{number}/24 dev ranks; ip addr add 10.0.2.{number}/24 dev sidecars")
        node.run("for link in lo ranks sidecars; do ip link set $link up; done")
        settings = {"host": f"10.0.2.{number}", "port": 9828, "peers": "10.0.2.1,10.0.2.2", "token": TOKEN}
        sidecars.append(stack.enter_context(SidecarOnNode(node, folder / f"node{number}", **settings)))
    for rank, (node, sidecar) in enumerate(zip(nodes, sidecars, strict=True)):
        store = "tcp://10.0.1.1:29500"
        miniature.start_rank(
            stack, sidecar, rank, "eagle", healthy_steps, store, node.enter, GLOO_SOCKET_IFNAME="ranks"
        )
    return nodes, sidecars
