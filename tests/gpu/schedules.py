"""Random schedules for two ranks. Half have one odd step on one rank, which may or may not change its kernels."""

import random

from tests.gpu.ranks.steps import GRAPH_TOKENS, Step

BACKENDS = {"tp": ("", "custom", "symm", "flashinfer"), "dp": ("",), "ep": ("", "modular", "modular", "deepep")}


def schedule(seed, layout, *, has_graphs):
    """Its steps, each as a pair, and the backend with which graphs are captured."""
    chance = random.Random(seed)
    backend = chance.choice(BACKENDS[layout])
    steps = [_usual(chance, layout, backend, has_graphs) for _ in range(chance.randint(2, 9))]
    if chance.random() < 0.5:
        pair, rank = chance.choice(steps[:-1]), chance.randrange(2)  # a step follows, so neither log just ends
        pair[rank] = chance.choice(_faults(chance, layout, pair, rank))
    return steps, backend


def _usual(chance, layout, backend, has_graphs):
    ways = ["eager", "compiled"]
    if has_graphs and chance.random() < 0.4:  # one rank may replay what the other runs eagerly
        sizes = [chance.choice(GRAPH_TOKENS)] * 2 if layout == "tp" else chance.choices(GRAPH_TOKENS, k=2)
        return [Step(chance.choice([*ways, "graph", "graph", "graph"]), size, backend=backend) for size in sizes]
    step = Step(tokens=chance.randint(2, 20), layers=chance.randint(1, 4), backend=backend)
    if layout == "tp":
        if chance.random() < 0.2:
            return [step._replace(is_strided=True, backend="custom")] * 2
        step = step._replace(backend=chance.choice(BACKENDS["tp"]), runs_ahead=chance.random() < 0.3)
        return [step._replace(how=chance.choice(ways)) for _ in range(2)]
    step = step._replace(balances=layout == "ep" and chance.random() < 0.2)
    others = [step, step._replace(tokens=chance.randint(2, 20)), step._replace(how="dummy", tokens=1)]
    return chance.sample([step._replace(how=chance.choice(ways)), chance.choice(others)], 2)


def _faults(chance, layout, pair, rank):
    step = pair[rank]
    eager = step._replace(how="eager") if step.how in ("graph", "compiled") else step
    faults = [
        step._replace(how="skipped"),
        eager._replace(layers=step.layers - 1),
        eager._replace(layers=step.layers + 1),
        eager._replace(backend=chance.choice(BACKENDS[layout])),
    ]
    other_graph = sum(GRAPH_TOKENS) - max(each.tokens for each in pair)
    if layout == "tp":
        faults += [eager._replace(tokens=step.tokens + 1), step._replace(gathers=False)]
        faults.append(eager._replace(is_strided=not step.is_strided, backend="custom"))
        return faults + [step._replace(tokens=other_graph)] * 3 * (step.how == "graph")
    sizes = [each.tokens for each in pair]
    faults += [eager._replace(sizes=each) for each in (sizes, sizes[::-1], [step.tokens] * 2, [sizes[0] + 1, sizes[1]])]
    faults += [eager._replace(swaps_sizes=True), step._replace(balances=layout == "ep" and not step.balances)]
    return faults + [step._replace(sizes=[other_graph] * 2)] * 3 * (step.how == "graph")
