"""Training in a loop of your own, as on a real robot: python examples/own_loop.py [STEPS]"""

import sys

import gymnasium

from td3_train import Agent, export

steps = int(sys.argv[1]) if len(sys.argv) > 1 else 10_000
env = gymnasium.make("Pendulum-v1")
agent = Agent(env.observation_space, env.action_space, preset="huber", period=0.05)

obs, _ = env.reset(seed=0)
for _step in range(steps):
    action = agent.act(obs, explore=True)
    next_obs, reward, terminated, truncated, _ = env.step(action)
    agent.observe(obs, action, float(reward), next_obs, terminated, truncated)
    agent.update()
    obs = env.reset()[0] if terminated or truncated else next_obs

agent.save("agent.safetensors")
export(agent, "policy.onnx")
