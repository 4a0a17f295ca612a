"""PPO, DQN and bandits, with the parts that only they use. `learners.py` picks one from a config."""
