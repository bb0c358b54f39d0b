"""From a network's output to the env's bounds: rescaled to them, or only clipped."""

from typing import Any

import numpy as np

from td3_serve._shared.errors import PolicyError, UsageError
from td3_train._exporters.ranges import action_range
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.questions import AmbiguityError, ImportContext, Question
from td3_train._spec.network import Network, bounded, rescaled, scaled
from td3_train._spec.schema import Spec


def is_unit(bounds: Any) -> bool:
    return bounds is not None and bool(np.allclose(bounds, [[-1], [1]], rtol=0, atol=1e-6))


def _ask_for_bounds(actor: StoredActor | None, spec: Spec) -> Question:
    if spec.action.rescales:
        return Question(
            "the bounds of the env's action space, before the spec's scale. Give them as raw_clip "
            "in its [action]: mostly [-1, 1], and in Isaac Lab the config's clip_actions"
        )
    if actor and actor.rescales == "always":
        isaac = ". In Isaac Lab, they are the config's clip_actions" * (actor.format == "rl_games")
        return Question(
            f"the bounds of the env's action space, to which {actor.format} rescales (--bounds "
            f"LOW:HIGH){isaac}"
        )
    what = "a tanh is" if actor else "-1 and 1 are"
    return Question(f"the bounds that {what} scaled to (--bounds LOW:HIGH)")


def _ask_for_rescale(cause: str) -> AmbiguityError:
    return AmbiguityError(
        Question(
            f"whether -1 and 1 stand for the bounds, since {cause} and the bounds are others. If "
            "so, pass --rescale. If the bounds only clip, pass --no-rescale",
            [{"rescale": True}, {"rescale": False}],
        )
    )


def actor_to_bounds(
    actor: StoredActor, network: Network, given: ImportContext, is_squashed: bool
) -> Network:
    """The library's last step. `is_squashed` says that the network gives -1 to 1."""
    options, size = given.options, network.action_size
    bounds, rescales = given.bounds(size), options.rescale
    if own := actor.bounds:
        if len(own[0]) != size:
            raise PolicyError(f"its bounds do not fit its {size} actions")
        if is_squashed:
            network = rescaled(network, own)
        elif actor.scales_linear:
            return scaled(network, (own[1] - own[0]) / 2, (own[1] + own[0]) / 2)
        else:
            network = bounded(network, own)
        if not is_unit(own):
            if rescales:
                raise UsageError("the file records its bounds, so there is nothing to --rescale")
            return network
        # A wrapper may have rescaled the action. Narrower --bounds are a tighter clip.
        narrows = bounds and options.bounds and np.abs(bounds).max() <= 1
        if (
            rescales is None
            and bounds
            and not (is_unit(bounds) or narrows or given.spec.action.rescales)
        ):
            raise _ask_for_rescale("it was trained on actions from -1 to 1")
    elif actor.lacks_bounds and not (options.bounds or given.spec.action.raw_clip):
        raise AmbiguityError(
            _ask_for_bounds(None, given.spec)
            if given.spec.action.rescales
            else Question(actor.lacks_bounds)
        )
    elif rescales is None and actor.rescales == "always":
        rescales = True
    elif (
        rescales is None and is_squashed and (actor.lacks_bounds or not given.spec.action.rescales)
    ):
        if actor.rescales == "ask" and bounds and not is_unit(bounds):
            raise _ask_for_rescale(f"{actor.format} leaves scaling to the model's own code,")
        rescales = True
    if rescales and not bounds:
        raise AmbiguityError(_ask_for_bounds(actor, given.spec))
    if rescales and bounds:
        return rescaled(network, bounds)
    return bounded(network, (-np.ones(size), np.ones(size))) if is_squashed else network


def graph_to_bounds(network: Network, given: ImportContext) -> Network:
    """Exporters often leave out the scaling that follows the network. Raises AmbiguityError."""
    bounds, rescales = given.bounds(network.action_size), given.options.rescale
    if rescales is None and bounds and not is_unit(bounds):
        asked = given.options.bounds or given.env_bounds
        if (
            asked
            and not given.spec.action.rescales
            and is_unit(action_range(network.model, network.action_size))
        ):
            raise _ask_for_rescale("the graph ends in a tanh or a clip to -1 and 1,")
    if rescales and not bounds:
        raise AmbiguityError(_ask_for_bounds(None, given.spec))
    return rescaled(network, bounds) if rescales and bounds else network
