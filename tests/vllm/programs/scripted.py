"""A script that holds `LLM`s, and does the things listed in the option `steps`. `llm` has their arguments."""

import gc
import json
import os
import sys
import time
from pathlib import Path

from results import hand_over


def main(options):
    if "runtime_env" in options:
        import ray

        ray.init(runtime_env=options["runtime_env"])
    import torch
    from vllm import LLM, SamplingParams

    llms, is_first_rank = [], os.environ.get("RANK", "0") == "0"
    for step, *arguments in map(str.split, options["steps"]):
        if step == "load":
            llms.append(LLM(f"{options['models']}/llama", **options["llm"]))
        elif step == "drop":
            llms.pop()
            gc.collect()
        elif step == "generate":
            llms[-1].generate("w5 w6 w7", SamplingParams(max_tokens=30, ignore_eos=True), use_tqdm=False)
        elif step == "leave_a_request":
            llms[-1].llm_engine.add_request("0", "w5 w6", SamplingParams(max_tokens=30, ignore_eos=True))
            llms[-1].llm_engine.step()
        elif step == "evaluate":  # on the first rank alone, while the others wait in a group of the script's
            time.sleep(float(arguments[0]) * is_first_rank)
            torch.distributed.barrier()
        elif step == "train":  # on the first rank alone, while the others go on into vLLM
            end = time.monotonic() + float(arguments[0]) * is_first_rank
            while time.monotonic() < end:
                torch.ones(64, 64).matmul(torch.ones(64, 64))
        elif step == "rpc":
            llms[-1].collective_rpc(nap, args=(float(arguments[0]),))
        elif step == "sleep":
            time.sleep(float(arguments[0]))
        elif step == "await":
            Path(options["results"], f"at-{arguments[0]}").touch()
            while not Path(options["results"], f"past-{arguments[0]}").exists():
                time.sleep(0.05)
    hand_over(options, {})


def nap(worker, seconds):
    time.sleep(seconds)


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
