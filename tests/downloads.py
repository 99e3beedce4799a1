"""Real models from the Hub, for the tests that may use the network."""

import os

import pytest
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

CHAT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

downloads = pytest.mark.skipif(
    not os.environ.get("KILNLINE_TEST_DOWNLOADS"), reason="downloads from the Hub"
)


def skip_unless_served(name):
    """A mirror may lack a model. Asked without our code, so that our own faults still fail."""
    hub = HfApi()
    try:  # the two requests that start a download
        list(hub.list_repo_tree(name, revision=hub.model_info(name).sha, recursive=True))
    except HfHubHTTPError as error:
        if error.response.status_code not in (403, 404):
            raise
        pytest.skip(f"the Hub answers {error.response.status_code} for {name}")
