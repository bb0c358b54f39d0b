"""Two envs' steps. The first release stored an agent after 9 of them, and its buffer after 14."""

import numpy as np


def feed(agent, times):
    actions = []
    for t in times:
        for env in (7, 3):
            obs, after = (
                {"state": [env + np.sin(x), 0], "privileged_state": [x]} for x in (t, t + 1)
            )
            actions.append(agent.act(obs, env_index=env))
            agent.observe(obs, actions[-1], t * env / 9, after, False, t == env + 4, env_index=env)
            agent.update()
    return np.array(actions)
