"""The invented regulations and firms. They are no compliance advice."""

from collections.abc import Sequence

SANCTIONS = "SAN-1"
STRUCTURING = "STR-2"
DORMANCY = "DOR-3"
IDENTITY = "KYC-4"
WORDING = {
    SANCTIONS: "Flag any dealing with a listed firm: {}",
    STRUCTURING: "Flag three or more amounts from {} to under {}.",
    DORMANCY: "Flag a dormant account with an amount of {} or more.",
    IDENTITY: "With nothing to flag, request information unless identity is verified.",
}
# What a case of each tier can be flagged under. IDENTITY applies in all of them.
TIERS = {"easy": (SANCTIONS,), "medium": (STRUCTURING,), "hard": (SANCTIONS, STRUCTURING, DORMANCY)}
# The fixed level's values.
LISTED = ("Norvax", "Keldra", "Ostrel", "Bravik", "Tamsor", "Quillo", "Zefrin", "Harvol")
THRESHOLD = 10_000
JUST_UNDER = 9_000


def texts(listed: Sequence[str], low: int, high: int, limit: int) -> dict[str, str]:
    return WORDING | {
        SANCTIONS: WORDING[SANCTIONS].format(", ".join(listed)),
        STRUCTURING: WORDING[STRUCTURING].format(f"{low:,}", f"{high:,}"),
        DORMANCY: WORDING[DORMANCY].format(f"{limit:,}"),
    }
