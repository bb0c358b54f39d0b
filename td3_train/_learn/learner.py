"""The TD3 update. Every preset is a setting of this one learner."""

import copy
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from td3_serve._errors import UsageError
from td3_train._arrays import Rows
from td3_train._config.schema import Config
from td3_train._learn.losses import Losses, LossLog
from td3_train._learn.networks import ActorNetwork, Critics


class Batch(NamedTuple):
    """Transitions as the networks take them: inputs normalised, actions in [-1, 1]."""

    inputs: Rows  # (B, F), the actor's
    critic_inputs: Rows  # (B, C)
    actions: Rows  # (B, M)
    returns: Rows  # (B,), discounted over the window's k steps
    next_inputs: Rows  # k steps on
    next_critic_inputs: Rows
    discounts: Rows  # (B,), gamma^k, or 0 after a termination


@dataclass(frozen=True)
class Snapshot:
    """Copies of some critics, with their targets and their optimiser's moments."""

    members: tuple[int, ...]
    tensors: dict[str, Tensor]


def _adam(network: nn.Module, rate: float, halted: Tensor | None) -> torch.optim.Adam:
    on_gpu = next(network.parameters()).is_cuda
    optimizer = torch.optim.Adam(network.parameters(), lr=rate, fused=True, capturable=on_gpu)
    # The fused step does nothing while found_inf is 1: that is how GradScaler skips one without
    # waiting. The other is about the steps before a graph is captured, which are meant.
    vars(optimizer).update(found_inf=halted, _warned_capturable_if_run_uncaptured=True)
    # Adam would make these at its first step. Made now, a checkpoint always has the same tensors.
    for parameter in network.parameters():
        optimizer.state[parameter] = {
            "step": torch.zeros((), dtype=torch.float32, device=parameter.device),
            "exp_avg": torch.zeros_like(parameter),
            "exp_avg_sq": torch.zeros_like(parameter),
        }
    return optimizer


class Learner:
    def __init__(
        self, inputs: int, critic_inputs: int, actions: int, config: Config, device: torch.device
    ) -> None:
        self.config, self.device = config, device
        self.updates = 0
        random = torch.Generator().manual_seed(config.seed)
        self.actor = ActorNetwork(
            [inputs, *config.actor_hidden, actions], config.actor_activation, random
        ).to(device)
        widths = [critic_inputs + actions, *config.critic_hidden, 1]
        self.critics = Critics(widths, config, random).to(device)
        self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.optimistic_actor = copy.deepcopy(self.actor) if config.optimistic_actor else None
        self.loss_log = LossLog(device)
        self._actors_moved = False
        halted = self.loss_log.halted
        self._optimizers = {
            "actor": _adam(self.actor, config.actor_lr, halted),
            "critics": _adam(self.critics, config.critic_lr, halted),
        }
        if self.optimistic_actor:
            self._optimizers["optimistic_actor"] = _adam(
                self.optimistic_actor, config.actor_lr, halted
            )
        self.members = self._valid(config.critic_members)

    def advance(self, descend: Callable[[bool], None]) -> None:
        """Counts an update, whose arithmetic `descend` does: the method, or a replay of it."""
        actors_turn = (self.updates + 1) % self.config.policy_delay == 0
        descend(actors_turn)
        self.updates += 1
        self._actors_moved |= actors_turn
        if self.optimistic_actor and self.updates % self.config.optimistic_reset == 0:
            self.optimistic_actor.load_state_dict(self.actor.state_dict())

    @torch.enable_grad()
    def descend(self, batch: Batch, noise: Tensor, actors_turn: bool) -> None:
        """`noise` is standard normal, drawn for each row and dimension of the actions.

        On a GPU it never waits for a result, so that a CUDA graph can hold it.
        """
        config, members = self.config, self.members

        target = self.target_values(batch, noise)
        values = self.critics(batch.critic_inputs, batch.actions, members)
        distance = functional.huber_loss if config.loss == "huber" else functional.mse_loss
        loss = distance(values, target.expand_as(values)) * len(members)  # each critic's own mean
        self._minimize("critics", loss)
        self.loss_log.note("q_value", values.detach().mean())

        if actors_turn:
            judges = members[:1] if config.actor_objective == "first" else members
            worth = self.critics(batch.critic_inputs, self.actor(batch.inputs), judges).amin(0)
            self._minimize("actor", -worth.mean())
        if actors_turn and self.optimistic_actor:
            actions = self.optimistic_actor(batch.inputs)
            worth = self.critics(batch.critic_inputs, actions, members).amax(0)
            self._minimize("optimistic_actor", -worth.mean())
        if actors_turn or config.target_update == "every_update":
            self._move_targets()

    def losses(self, unit: float = 1.0) -> Losses:
        """The latest, with the actors' if they have moved since the last call.

        `unit` is what a value of 1 is worth in the env's rewards.
        """
        actors = self._actors_moved * (2 if self.optimistic_actor else 1)
        self._actors_moved = False
        return self.loss_log.read(actors, unit)

    @torch.no_grad()
    def rescale(self, values: float) -> None:
        """The inputs or the rewards are scaled anew, and the critics' values by this factor.

        Adam starts afresh: its moments would remember gradients of another size for very long.
        """
        for critics in (self.critics, self.target_critics):
            for parameter in critics.layers[-1]:
                parameter.mul_(values)
        for name, tensor in self.tensors().items():
            if name.startswith("adam."):
                tensor.zero_()

    def _minimize(self, owner: str, loss: Tensor) -> None:
        """Only the owner's parameters get a gradient, so an actor's loss never moves a critic."""
        self.loss_log.note_loss(owner.removesuffix("s"), loss)
        optimizer = self._optimizers[owner]
        parameters = optimizer.param_groups[0]["params"]
        for each, gradient in zip(parameters, torch.autograd.grad(loss, parameters), strict=True):
            each.grad = gradient.contiguous()
        optimizer.step()

    @torch.no_grad()
    def target_actions(self, next_inputs: Tensor, noise: Tensor) -> Tensor:
        limit = self.config.target_noise_clip
        smoothing = (noise * self.config.target_noise).clamp(-limit, limit)
        return torch.clamp(self.target_actor(next_inputs) + smoothing, -1, 1)

    @torch.no_grad()
    def target_values(self, batch: Batch, noise: Tensor) -> Tensor:
        actions = self.target_actions(batch.next_inputs, noise)
        future: Tensor = self.target_critics(batch.next_critic_inputs, actions, self.members).amin(
            0
        )
        values: Tensor = batch.returns * (self.config.reward_scale or 1) + batch.discounts * future
        return values

    @torch.no_grad()
    def _move_targets(self) -> None:
        targets: list[Tensor] = [*self.target_actor.parameters(), *self.target_critics.parameters()]
        sources: list[Tensor] = [*self.actor.parameters(), *self.critics.parameters()]
        torch._foreach_lerp_(targets, sources, self.config.tau)
        # Running statistics are averages already.
        for target, source in (
            (self.target_actor, self.actor),
            (self.target_critics, self.critics),
        ):
            for old, new in zip(target.buffers(), source.buffers(), strict=True):
                old.copy_(new)

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, by name. These are the live tensors, not copies."""
        tensors: dict[str, Tensor] = {}
        for owner in (*self._optimizers, "target_actor", "target_critics"):
            tensors |= {
                f"{owner}.{name}": each for name, each in getattr(self, owner).named_buffers()
            }
            for name, parameter in getattr(self, owner).named_parameters():
                tensors[f"{owner}.{name}"] = parameter.detach()
                if owner in self._optimizers:
                    for key, value in self._optimizers[owner].state[parameter].items():
                        tensors[f"adam.{owner}.{name}.{key}"] = value
        return tensors

    def _per_member(self) -> Iterator[tuple[str, Tensor]]:
        return ((n, t) for n, t in self.tensors().items() if "critics." in n and t.ndim)

    def _valid(self, members: Iterable[int] | None) -> tuple[int, ...]:
        everyone = range(self.config.critics)
        chosen = tuple(sorted(set(everyone if members is None else members)))
        if not chosen or any(member not in everyone for member in chosen):
            raise UsageError(f"choose critics from 0 to {len(everyone) - 1}, not {list(chosen)}")
        return tuple(map(int, chosen))

    def choose(self, members: Sequence[int] | None) -> None:
        self.members = self._valid(members)
        self._halt_the_others()

    def _halt_the_others(self) -> None:
        """Without a gradient, Adam's momentum would still carry them on."""
        others = [member for member in range(self.config.critics) if member not in self.members]
        for name, tensor in self._per_member():
            if name.endswith(".exp_avg"):
                tensor[others] = 0

    def snapshot(self, members: Sequence[int] | None) -> Snapshot:
        chosen = self._valid(members)
        return Snapshot(chosen, {name: t[list(chosen)] for name, t in self._per_member()})

    def restore(self, snapshot: Snapshot) -> None:
        chosen = list(self._valid(snapshot.members))
        live = dict(self._per_member())
        shapes = [{n: t.shape[1:] for n, t in each.items()} for each in (live, snapshot.tensors)]
        if shapes[0] != shapes[1]:
            raise UsageError("the snapshot is of critics with other widths")
        for name, tensor in live.items():
            tensor[chosen] = snapshot.tensors[name].to(tensor.device)
        self._halt_the_others()
