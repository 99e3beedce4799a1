"""The agent branch: a language-model policy that learns from an environment's rewards.

The way from an environment to a gradient:

    connections.py    exchanges messages with a class in this process, or with openenv/'s client
    audit/, text/     the two tasks: each turns replies into steps, and scores a trained policy
    environment.py    plays episodes of either task with any actor
    policy.py         a language model as an actor, on the tokens of chat.py and trees.py
    reinforce.py      the objective, which training.py runs after warm_start.py
"""
