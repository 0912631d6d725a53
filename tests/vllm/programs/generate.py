"""Generates with vLLM's `LLM`. Options: `model`, `llm` (its arguments), and by rank `prompts` and `max_tokens`."""

import json
import os
import sys

from results import hand_over


def record_medusa_drafts():
    from vllm.plugins import load_general_plugins

    load_general_plugins()  # the stand-ins must be in place before the workers are imported
    from vllm.spec_decode.medusa_worker import MedusaWorker

    drafts, propose = [], MedusaWorker.get_spec_proposals

    def propose_and_record(*args, **kwargs):
        proposals = propose(*args, **kwargs)
        drafts.append(proposals.proposal_token_ids.tolist())
        return proposals

    MedusaWorker.get_spec_proposals = propose_and_record
    return drafts


def main(options):
    rank = int(os.environ.get("RANK", "0"))
    if rank == options.get("patches_off_on"):
        os.environ["STALLSCOPE_PATCHES"] = "off"
    from vllm import LLM, SamplingParams

    drafts = record_medusa_drafts() if options.get("medusa") else None
    llm = LLM(f"{options['models']}/{options.get('model', 'llama')}", enforce_eager=True, seed=0, **options["llm"])
    extra = {}
    if rank == options.get("slow_grammar_on"):
        from vllm.sampling_params import StructuredOutputsParams

        pattern = "|".join(f"(w{i * 7919})+[0-9]*" for i in range(1500))
        extra["structured_outputs"] = StructuredOutputsParams(regex=pattern)
    sampling = SamplingParams(temperature=0, max_tokens=options["max_tokens"][rank], ignore_eos=True, **extra)
    for _ in range(options.get("rounds", 2)):
        outputs = llm.generate(options["prompts"][rank], sampling, use_tqdm=False)
    hand_over(options, {"tokens": [list(output.outputs[0].token_ids) for output in outputs], "drafts": drafts})


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
