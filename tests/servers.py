"""A server in this process, on loopback, and the real openai client for it."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import openai

import cftokens
from cftokens.server.listening import listen
from cftokens.server.serve import api_server

PATIENCE = 60
STORY = [{"role": "user", "content": "Tell me a story."}]


@contextlib.contextmanager
def serving(*models, key=None, **options):
    with listen(0) as listener, api_server(models, api_key=key, **{"max_new_tokens": 12} | options) as server:
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"
        try:
            with openai.OpenAI(base_url=address, api_key=key or "none", max_retries=0, timeout=PATIENCE) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(PATIENCE)


def ask(client, messages=STORY, model="any", **parameters):
    return client.chat.completions.create(model=model, messages=messages, **parameters)


def check_serving(model):
    """What the server does on any backend. Streams and whole replies are under way together."""
    alone = [cftokens.generate(STORY, model, seed=seed, max_new_tokens=4).reply for seed in range(3)]

    def text(seed):
        if seed % 2:
            chunks = ask(client, seed=seed, stream=True)
            return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
        return ask(client, seed=seed).choices[0].message.content

    with serving(model, max_new_tokens=4) as client, ThreadPoolExecutor(3) as threads:
        assert list(threads.map(text, range(3))) == alone
        with ask(client, stream=True, max_tokens=100) as hung_up:
            next(hung_up)
        reply = ask(client, temperature=0, logprobs=True, top_logprobs=1)
    assert all(entry.bytes == entry.top_logprobs[0].bytes for entry in reply.choices[0].logprobs.content)
    assert cftokens.replay(reply.id, model).agreement == 1
