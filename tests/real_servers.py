"""llama-server and Ollama on loopback, each in a process of its own."""

import contextlib
import os
import socket
import subprocess
import time
from pathlib import Path

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, port, **environment):
    """The base URL of a server, once it lists its models."""
    url = f"http://127.0.0.1:{port}/v1"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, env=os.environ | environment, **quiet) as server:
        try:
            while not _answers(f"{url}/models"):
                assert server.poll() is None, f"{command[0]} has ended"
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def llama_server(path, *options):
    port = free_port()
    return running(["llama-server", "--model", str(path), "--host", "127.0.0.1", "--port", str(port), *options], port)


@contextlib.contextmanager
def ollama(path, folder):
    """It has the GGUF file as its one model, `tiny`."""
    port = free_port()
    environment = {"OLLAMA_HOST": f"127.0.0.1:{port}", "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    Path(folder, "Modelfile").write_text(f"FROM {path}\n")
    with running(["ollama", "serve"], port, **environment) as url:
        subprocess.run(
            ["ollama", "create", "tiny"], cwd=folder, env=os.environ | environment, check=True, capture_output=True
        )
        yield url


def _answers(url):
    with contextlib.suppress(httpx.TransportError):
        return httpx.get(url, trust_env=False).is_success
    return False
