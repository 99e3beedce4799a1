"""The wording of what ingest counts. Each is printed once with its count, and kept in the manifest.

Notes are counted under their wording, so any reader can add one of its own.
"""

USUAL_SEPARATOR = "<|endoftext|>"

CONVERSATIONS = "conversations, of which only the responses are trained on"
BLANK = "blank documents dropped"
NULL = "rows with a null text dropped"
CORRUPT = "corrupt documents skipped"
SEPARATOR_AS_TEXT = f"documents that hold {USUAL_SEPARATOR} as ordinary text"
CUT_LENGTH = "characters that documents were cut to, so that some are held out"

LEAKED = "validation documents dropped, since they repeat training text"
REPETITIVE = "validation documents kept for want of others, though they repeat training text"
SURPLUS = "validation documents left out, beyond validation_megabytes"
DUPLICATES_DROPPED = "documents that repeat an earlier one (dropped)"
DUPLICATES_KEPT = "documents that repeat an earlier one (kept; see text.data.drop_duplicates)"

TRANSFORM_DROPPED = "training documents that the transform dropped"
TRANSFORM_KEPT = "training documents that the transform left as they were"
TRANSFORM_CHANGED = "training documents that the transform changed"
TRANSFORM_LEAKED = "training documents dropped, since the transform put held-out text into them"
