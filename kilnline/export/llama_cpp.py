"""A GGUF file's check in llama.cpp, through a private llama-server."""

import http.client
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer

from kilnline.core.errors import KilnlineError
from kilnline.export.checks import Check, passed

# Rounding grows as a model grows sure of itself. Both files share one layout, which f16 tests.
_LIMITS = {"f16": 0.02, "q8_0": 0.25}
_TOP_TOKENS = 20
_SOCKET = "llama.sock"  # llama-server takes a host with this suffix for a path
_TIMEOUT_SECONDS = 300
_AWKWARD_TEXTS = (
    "It's 1234.50, isn't it?  Two spaces,\ta tab\r\nand\n\n\nlines.   ",
    " naïve Größe 東京 \U0001f525 x_1=-0.5e+10",
    "<eos> and <bos> are only text here",
)
# The server takes the shell's place. It is ended when our end of its input closes, even by kill -9.
_TIED_TO_US = 'exec 3<&0; (read -r _ <&3; kill -9 $$) & exec "$@"'
Ask = Callable[[str, dict[str, Any]], Any]


def check_in_llama_cpp(
    program: str, model: Any, tokenizer: Tokenizer, path: Path, precision: str, probes: torch.Tensor
) -> list[Check]:
    """Check that llama.cpp tokenizes as the tokenizer does, and predicts as the model does."""
    texts = [*_AWKWARD_TEXTS, *tokenizer.decode_batch(probes.tolist())]
    with llama_server(program, path, probes.shape[1] + 2) as ask:
        unequal = 0
        for text in texts:
            reply = ask("/tokenize", {"content": text, "add_special": True, "parse_special": False})
            if reply["tokens"] != tokenizer.encode(text).ids:
                unequal += 1
        tokens = passed(path, "llama.cpp", "texts with other token ids", unequal, 0)
        differences: list[float] = []
        for row in probes:
            differences += _differences(ask, model, tokenizer, row)
    mean = sum(differences) / len(differences)
    measure = "mean log-probability difference"
    return [tokens, passed(path, "llama.cpp", measure, mean, _LIMITS[precision])]


@torch.no_grad()
def _differences(ask: Ask, model: Any, tokenizer: Tokenizer, row: torch.Tensor) -> Iterator[float]:
    """For each prefix, yield how far llama.cpp's top log-probabilities lie from torch's.

    The distances are weighted by probability, since rounding moves unlikely tokens most.
    """
    expected = model(input_ids=row[None], use_cache=False).logits[0].log_softmax(-1)
    # The server holds back part of a character, so it is made to write a letter. The probabilities
    # that it reports are those from before that bias.
    request = {"n_predict": 1, "n_probs": _TOP_TOKENS, "temperature": 0}
    bias = [[tokenizer.token_to_id("a"), 1e4]]
    for at in range(len(row)):
        prompt = row[: at + 1].tolist()
        reply = ask("/completion", {"prompt": prompt, "logit_bias": bias, **request})
        top = reply["completion_probabilities"][0]["top_logprobs"]
        # JSON has no NaN, so the server writes null.
        found = torch.tensor([torch.nan if t["logprob"] is None else t["logprob"] for t in top])
        distance = (found - expected[at, [token["id"] for token in top]]).abs()
        yield float(found.softmax(0) @ distance)


@contextmanager
def llama_server(program: str, path: Path, context: int) -> Iterator[Ask]:
    """Serve one file on the CPU, and yield a function that posts to it.

    The server has no login. Its socket is a file in a private folder, since any user or web page
    could reach a port.
    """
    command = [program, "--model", str(path), "--ctx-size", str(context)]
    command += ["--parallel", "1", "--threads", "1", "--device", "none", "--no-warmup", "--offline"]
    # llama-server also takes its options from LLAMA_* variables.
    variables = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_")}
    with (
        # Not under TMPDIR, since a socket's path can have only about 100 bytes.
        tempfile.TemporaryDirectory(dir="/tmp") as folder,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            ["sh", "-c", _TIED_TO_US, "sh", *command, "--host", f"{folder}/{_SOCKET}"],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=variables,
        ) as server,
    ):
        address = f"{folder}/{_SOCKET}"
        try:
            _wait_until_ready(server, address)
            yield lambda route, body: _request(address, route, body)
        except (OSError, http.client.HTTPException) as error:
            log.seek(0)
            lines = log.read().decode(errors="replace").strip().splitlines()
            reasons = [line for line in lines if "error" in line.lower()][:1] or lines[-1:]
            raise KilnlineError(
                f"{program} could not run {path.name} ({'; '.join([str(error), *reasons])}). "
                "Update llama.cpp, or remove gguf from export.formats."
            ) from None


def _wait_until_ready(server: subprocess.Popen[bytes], address: str) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with suppress(OSError, http.client.HTTPException):
            _request(address, "/tokenize", {"content": ""})
            return
        time.sleep(0.05)
    raise OSError("it did not start")


def _request(address: str, route: str, body: dict[str, Any]) -> Any:
    connection = http.client.HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    try:
        connection.sock.settimeout(_TIMEOUT_SECONDS)
        connection.sock.connect(address)
        connection.request("POST", route, json.dumps(body), {"Content-Type": "application/json"})
        reply = connection.getresponse()
        content = reply.read().decode(errors="replace")
    finally:
        connection.close()
    if reply.status != http.HTTPStatus.OK:
        raise OSError(f"{route} answered {reply.status}: {content[:200]}")
    return json.loads(content)
