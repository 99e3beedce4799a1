"""Where text is split before a BPE merges it. Checking params reads this, so it imports nothing."""

# A word ends at white space or punctuation. BLOOM splits so, and therefore llama.cpp can.
SPACED_WORD = " ?[^(\\s|[.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c])]+"
