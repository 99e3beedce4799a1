"""A codec writes scenes as text to train on, and rolls scenes forward with a trained model.

Each has one folder, and belongs to one of two families that share their machinery:

    text/     plain text, a learnt BPE and constrained decoding: for motion/ and frames/
    words/    a fixed list of words, each one token: for kicks/ and impulses/

plugins/ wraps a project's own codec, and registry.py finds a codec by its name or its folder.
"""
