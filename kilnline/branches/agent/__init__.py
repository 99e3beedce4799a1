"""The agent branch: a language-model policy that learns from an environment's rewards.

The way from an environment to a gradient:

    connections.py    exchanges messages with a class in this process, or with openenv/'s client
    audit/, text/     two tasks: each turns replies into steps, and scores a trained policy
    prompts/          the third: rows of prompts, and a function that rewards a reply
    environment.py    plays episodes of any task with any actor
    policy.py         a language model as an actor, on the tokens of chat.py and trees.py
    sampler.py        draws a training step's actions, and finds their log-probabilities
    reinforce.py      the objective, which training.py runs after any warm_start.py
"""
