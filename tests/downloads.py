"""Real models from the Hub, for the tests that may use the network."""

import os

import pytest
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

downloads = pytest.mark.skipif(
    not os.environ.get("KILNLINE_TEST_DOWNLOADS"), reason="downloads from the Hub"
)


def skip_unless_served(name):
    """A mirror may lack a model. Asked without our code, so that our own faults still fail."""
    try:
        snapshot_download(name, allow_patterns=["config.json"])
    except (HfHubHTTPError, LocalEntryNotFoundError) as error:
        answer = error if isinstance(error, HfHubHTTPError) else error.__cause__
        if not isinstance(answer, HfHubHTTPError) or answer.response.status_code not in (403, 404):
            raise
        pytest.skip(f"the Hub answers {answer.response.status_code} for {name}")
