"""PPO, DQN and bandits, with the parts that only they use. `learners.py` names them all."""
