"""Drills vLLM's `LLM`, and then generates with it if nothing was found. Options: `llm` (its arguments), `skip`."""

import dataclasses
import json
import sys

from results import hand_over


def main(options):
    sys.path += options["sidecar_paths"]  # vLLM's environment has only the probe
    from vllm import LLM, SamplingParams

    import stallscope.api

    llm = LLM(f"{options['models']}/llama", **{"enforce_eager": True, "seed": 0, **options["llm"]})
    result = stallscope.api.drill(llm, skip=options["skip"])
    outputs = [] if result.found else llm.generate("w5 w6", SamplingParams(max_tokens=3, ignore_eos=True))
    hand_over(options, dataclasses.asdict(result) | {"tokens_after": [len(o.outputs[0].token_ids) for o in outputs]})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
