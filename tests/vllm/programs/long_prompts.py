"""Sends an `LLM` the requests in the option `requests`, one batch after another, and reports what became of each."""

import json
import sys

from results import hand_over


def main(options):
    from vllm import LLM, SamplingParams

    llm, outcomes = LLM(f"{options['models']}/llama", **options["llm"]), []
    for lengths, sampling in options["requests"]:
        prompts = [{"prompt_token_ids": [9] * length} for length in lengths]
        try:
            outputs = llm.generate(prompts, SamplingParams(ignore_eos=True, **sampling), use_tqdm=False)
            outcomes.append([len(output.outputs[0].token_ids) for output in outputs])
        except ValueError as error:
            outcomes.append(str(error))
        print("outcome:", outcomes[-1])
    hand_over(options, {"outcomes": outcomes})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
