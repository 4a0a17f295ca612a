import gymnasium as gym


def cartpole_actions(act, episodes):
    """Episode `i` has the seed `i`. `act` takes the observation, and whether it is an episode's first."""
    env, played = gym.make("CartPole-v1"), []
    for episode in range(episodes):
        obs, actions, done = env.reset(seed=episode)[0], [], False
        while not done:
            actions.append(int(act(obs, not actions)))
            obs, _, terminated, truncated, _ = env.step(actions[-1])
            done = terminated or truncated
        played.append(actions)
    return played


def embedded_actions(policy, seed, id, episodes):
    agent = policy.agent(seed, id=id)

    def act(obs, first):
        if first:
            agent.reset()
        return agent.act(obs).action

    return cartpole_actions(act, episodes)
