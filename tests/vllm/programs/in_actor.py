"""Holds an `LLM` in a Ray actor, as OpenRLHF and verl do. With the option `kills`, it ends with `ray.kill`."""

import json
import sys

import ray
from results import hand_over


@ray.remote
class Rollouts:
    def __init__(self, options):
        from vllm import LLM

        self.llm = LLM(f"{options['models']}/llama", **options["llm"])

    def generate(self):
        return len(self.llm.generate("w5 w6 w7", use_tqdm=False))


if __name__ == "__main__":
    options = json.loads(sys.argv[1])
    actor = Rollouts.remote(options)
    hand_over(options, ray.get(actor.generate.remote()))
    if options["kills"]:
        ray.kill(actor)
