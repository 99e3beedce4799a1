"""The physics branch: a language model that predicts how bodies move.

The way from a scene to a rollout:

    sources/     reads scene files, or asks simulation/ for scenes, and fills the store in data/
    codecs/      writes scenes as text to train on, and turns a model's text back into motion
    model/       makes the initial weights, joins a trained model to its codec, and exports both
    scoring/     compares the model's rollouts with the true frames and with baselines

geometry/ finds contacts and joints for the codecs and the scores.
"""
