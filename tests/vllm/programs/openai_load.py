"""Sends four requests a second through the official OpenAI client, which does not retry, and prints each outcome.

Its arguments are the address, and a file of the prompts and lengths to take turns with. Every other request streams.
"""

import itertools
import json
import sys
import threading
import time
from pathlib import Path

import openai

client = openai.OpenAI(base_url=f"{sys.argv[1]}/v1", api_key="none", max_retries=0, timeout=120)


def ask(prompt, tokens, streams):
    times, text, error = [time.time()], "", None
    try:
        options = {"max_tokens": tokens, "temperature": 0, "stream": streams, "extra_body": {"ignore_eos": True}}
        answer = client.completions.create(model="tiny", prompt=prompt, **options)
        for part in answer if streams else [answer]:
            text += part.choices[0].text
            times.append(time.time())
    except Exception as raised:
        error = f"{type(raised).__name__}: {raised}"
    times.append(time.time())
    wait = max(later - earlier for earlier, later in itertools.pairwise(times))
    outcome = {"sent": times[0], "ended": times[-1], "wait": wait, "text": text, "error": error}
    sys.stdout.write(json.dumps({"prompt": prompt, "tokens": tokens, **outcome}) + "\n")


start = time.monotonic()
for count, (prompt, tokens) in enumerate(itertools.cycle(json.loads(Path(sys.argv[2]).read_text()))):
    time.sleep(max(0, start + count / 4 - time.monotonic()))
    threading.Thread(target=ask, args=(prompt, tokens, count % 2 == 0), daemon=True).start()
