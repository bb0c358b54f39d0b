"""The TD3 update. Every preset is a setting of this one learner."""

import copy
import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from td3_serve._shared.errors import UsageError
from td3_train._actor.actor import deviation_sum, log_deviations
from td3_train._actor.layers import Linear
from td3_train._arrays import Rows
from td3_train._config.schema import Config, cloning_weight
from td3_train._learn.adam import Adam
from td3_train._learn.losses import Losses, LossLog
from td3_train._learn.networks import ActorNetwork, Critics
from td3_train._learn.values import CategoricalValues, ScalarValues

# Of a new actor, and of one that is given, whose noise is already as it should be.
_FIRST_TEMPERATURES = 0.01, 0.001
_RATE_EVERY = 16
# The weight of smoothness among nearby observations, against that of smoothness in time.
_ASIDE = 0.25


class Batch(NamedTuple):
    """Transitions as the networks take them: inputs normalised, actions in [-1, 1]."""

    inputs: Rows  # (B, F), the actor's
    critic_inputs: Rows  # (B, C)
    actions: Rows  # (B, M)
    returns: Rows  # (B,), discounted over the window's k steps
    next_inputs: Rows  # k steps on
    next_critic_inputs: Rows
    discounts: Rows  # (B,), gamma^k, or 0 after a termination
    # (2B, F), for `action_smoothness`: the actor's inputs one step on, and then a little aside
    neighbours: Rows | None = None

    def given(self) -> list[Rows]:
        return [each for each in self if each is not None]


@dataclass(frozen=True)
class Snapshot:
    """Copies of some critics, with their targets and their optimiser's moments."""

    members: tuple[int, ...]
    tensors: dict[str, Tensor]


class Learner:
    def __init__(
        self, inputs: int, critic_inputs: int, actions: int, config: Config, device: torch.device
    ) -> None:
        self.config, self.device = config, device
        self.updates = 0
        random = torch.Generator().manual_seed(config.seed)
        outputs = actions * (1 + config.stochastic_actor)
        # An actor that is given has no batch norm, and weights of any length.
        plain = dict.fromkeys(["batch_norm", "weight_norm"] if config.init else [], False)
        widths = [inputs, *config.actor_hidden, outputs]
        self.actor = ActorNetwork(widths, config.model_copy(update=plain), random)
        widths = [critic_inputs + actions, *config.critic_hidden, config.critic_atoms]
        self.critics = Critics(widths, config, random)
        self.actor.place(device)
        self.critics.place(device)
        self.target_critics = copy.deepcopy(self.critics).requires_grad_(False)
        self.target_actor = None
        if config.target_actor:
            self.target_actor = copy.deepcopy(self.actor).requires_grad_(False)
        self.optimistic_actor = copy.deepcopy(self.actor) if config.optimistic_actor else None
        self.values = (
            CategoricalValues(config, device) if config.critic_atoms > 1 else ScalarValues(config)
        )
        self.loss_log = LossLog(device)
        self._actors_moved = False
        self.optimizers = {
            owner: Adam(dict(network.named_parameters()), rate)
            for owner, rate in (
                ("actor", config.actor_lr),
                ("critics", config.critic_lr),
                ("optimistic_actor", config.actor_lr),
            )
            if (network := getattr(self, owner))
        }
        # Of a stochastic actor: the worth of its entropy, learnt so that it keeps this much.
        self.log_temperature = nn.Parameter(
            torch.tensor(math.log(_FIRST_TEMPERATURES[bool(config.init)]), device=device)
        )
        self._entropy = actions * math.log(config.actor_deviation * math.sqrt(2 * math.pi * math.e))
        if config.stochastic_actor:
            self.optimizers["temperature"] = Adam({"log": self.log_temperature}, config.actor_lr)
        self.members = self._valid(config.critic_members)

    def descend(self, batch: Batch, noise: Tensor, actors_turn: bool) -> None:
        """`noise` is standard normal, drawn for each row and dimension of the actions.

        It never waits for a result, so that a compiler or a CUDA graph can hold it.
        """
        self.learn_values(batch, noise)
        if actors_turn:
            self.learn_actions(batch, noise)
        self.move_targets(actors_turn)

    @torch.enable_grad()
    def learn_values(self, batch: Batch, noise: Tensor) -> None:
        with torch.no_grad():
            next_actions, bonus = self.target_actions(batch.next_inputs, noise)
            now = torch.cat([batch.critic_inputs, batch.actions], dim=1)
            later = torch.cat([batch.next_critic_inputs, next_actions], dim=1)
            future = self.target_critics(later, self.members, beside=now)
            rewards = batch.returns * (self.config.reward_scale or 1) + batch.discounts * bonus
            target = self.values.target(future, rewards, batch.discounts)
        outputs = self.critics(now, self.members, beside=later, learns=True)
        self._minimize("critics", self.values.loss(outputs, target))
        self.loss_log.note("q_value", self.values.mean(outputs.detach()).mean())

    @torch.enable_grad()
    def learn_actions(self, batch: Batch, noise: Tensor) -> None:
        config = self.config
        judges = self.members[:1] if config.actor_objective == "first" else self.members
        goals = [("actor", judges, torch.amin), ("optimistic_actor", self.members, torch.amax)]
        for owner, members, choose in goals[: 1 + config.optimistic_actor]:
            sums, roughness = self._act_on(owner, batch, noise.shape[1])
            actions, entropy = self._sampled(sums, noise)
            outputs = self.critics(torch.cat([batch.critic_inputs, actions], dim=1), members)
            values = choose(self.values.mean(outputs), 0)
            loss = roughness - values.mean()
            if weight := cloning_weight(config):  # TD3+BC, times the values' size
                distance = (actions - batch.actions).square().mean()
                loss = loss + weight * values.detach().abs().mean() * distance
            if config.saturation_penalty:
                loss = loss + config.saturation_penalty * sums[:, : noise.shape[1]].square().mean()
            if entropy is not None:
                loss = loss - self.log_temperature.detach().exp() * entropy.mean()
            self._minimize(owner, loss)
            if entropy is not None and owner == "actor":
                excess = entropy.detach().mean() - self._entropy
                self._minimize("temperature", self.log_temperature.exp() * excess)

    def _act_on(self, owner: str, batch: Batch, size: int) -> tuple[Tensor, Tensor | float]:
        """An actor's sums, and CAPS's penalty: how far its action is from its neighbours'.

        The distances are squared. Plain ones pull as hard at a gait as at a twitch, and a robot
        then learns to stand still.
        """
        if batch.neighbours is None:
            return getattr(self, owner)(batch.inputs, learns=True), 0.0
        sums = getattr(self, owner)(torch.cat([batch.inputs, batch.neighbours]), learns=True)
        actions = sums[:, :size].tanh().view(3, -1, size)
        later, aside = (actions[1:] - actions[0]).square().mean((1, 2))
        return sums[: len(batch.inputs)], self.config.action_smoothness * (later + _ASIDE * aside)

    def target_actions(self, next_inputs: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | float]:
        """With what their entropy is worth."""
        actions, entropy = self._sampled((self.target_actor or self.actor)(next_inputs), noise)
        if entropy is not None:
            return actions, self.log_temperature.exp() * entropy
        limit = self.config.target_noise_clip
        smoothing = (noise * self.config.target_noise).clamp(-limit, limit)
        return torch.clamp(actions + smoothing, -1, 1), 0.0

    def _sampled(self, sums: Tensor, noise: Tensor) -> tuple[Tensor, Tensor | None]:
        """Actions, and of a stochastic actor minus their log density: SAC's squashed Gaussian."""
        if not self.config.stochastic_actor:
            return sums.tanh(), None
        means, spread = sums.chunk(2, dim=1)
        drawn = means + (logs := log_deviations(spread)).exp() * noise
        squashing = 2 * (math.log(2) - drawn - functional.softplus(-2 * drawn))
        gaussian = logs + (noise.square() + math.log(2 * math.pi)) / 2
        return drawn.tanh(), (gaussian + squashing).sum(1)

    def _minimize(self, owner: str, loss: Tensor) -> None:
        """Only the owner's parameters get a gradient, so an actor's loss never moves a critic."""
        optimizer = self.optimizers[owner]
        if owner != "temperature":
            self.loss_log.note_loss(owner.removesuffix("s"), loss)
        optimizer.step(torch.autograd.grad(loss, optimizer.parameters), self.loss_log.is_halted)
        if owner != "temperature":
            getattr(self, owner).keep_length()

    @torch.no_grad()
    def move_targets(self, actors_turn: bool) -> None:
        if not actors_turn and self.config.target_update == "with_actor":
            return
        torch._foreach_lerp_(*self._followers, self.config.tau)
        if self.target_actor and self.actor.norms:  # running statistics are averages already
            torch._foreach_copy_(list(self.target_actor.buffers()), list(self.actor.buffers()))

    @functools.cached_property
    def _followers(self) -> tuple[list[Tensor], list[Tensor]]:
        """The targets' parameters, and those that they follow."""
        owners = ["critics", *(["actor"] if self.target_actor else [])]
        targets, sources = (
            [each for owner in owners for each in getattr(self, prefix + owner).parameters()]
            for prefix in ("target_", "")
        )
        return targets, sources

    def advance(self, descend: Callable[[bool], None]) -> None:
        """Counts an update, whose arithmetic `descend` does: the method, or a replay of it."""
        config = self.config
        if config.final_lr_share != 1 and self.updates % _RATE_EVERY == 0:
            self.set_rates()
        is_alone = self.updates < (config.actor_starts or 0)
        actors_turn = not is_alone and (self.updates + 1) % config.policy_delay == 0
        descend(actors_turn)
        if is_alone and config.target_update == "with_actor":
            self.move_targets(True)
        self.updates += 1
        self._actors_moved |= actors_turn
        if self.optimistic_actor and self.updates % config.optimistic_reset == 0:
            self.optimistic_actor.load_state_dict(self.actor.state_dict())

    @torch.no_grad()
    def start_from(self, layers: Sequence[Linear]) -> None:
        """Gives every actor these weights. A stochastic one gets `actor_deviation` too."""
        for actor in filter(None, (self.actor, self.target_actor, self.optimistic_actor)):
            for (weight, bias), given in zip(actor.layers, layers, strict=True):
                weight.zero_()[: given.gives] = torch.from_numpy(given.weight)
                bias.fill_(deviation_sum(self.config.actor_deviation))
                bias[: given.gives] = torch.from_numpy(given.bias)

    def set_rates(self) -> None:
        """They fall in a straight line, in small steps."""
        done = (self.updates - self.updates % _RATE_EVERY) / (
            self.config.lr_decay_updates or math.inf
        )
        share = 1 + (self.config.final_lr_share - 1) * min(done, 1)
        for optimizer in self.optimizers.values():
            optimizer.rate.fill_(optimizer.first_rate * share)

    def losses(self, unit: float = 1.0) -> Losses:
        """The latest, with the actors' if they have moved since the last call.

        `unit` is what a value of 1 is worth in the env's rewards.
        """
        actors = self._actors_moved * (2 if self.optimistic_actor else 1)
        self._actors_moved = False
        critic = 1 if self.config.critic_atoms > 1 else unit**2
        return self.loss_log.read([critic, *[unit] * (1 + actors)])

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

    def tensors(self) -> dict[str, Tensor]:
        """All that a checkpoint needs, by name. They share the live tensors' memory."""
        return {name: tensor.detach() for name, tensor in self._named_tensors().items()}

    def changing_tensors(self) -> list[Tensor]:
        """All that the update reads or writes, beside its batch."""
        atoms = [self.values.atoms] if isinstance(self.values, CategoricalValues) else []
        rates = [optimizer.rate for optimizer in self.optimizers.values()]
        unused = [] if self.config.stochastic_actor else [self.log_temperature]
        return [*self._named_tensors().values(), self.loss_log.values, *rates, *atoms, *unused]

    def _named_tensors(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for owner in ("actor", "critics", "optimistic_actor", "target_actor", "target_critics"):
            if network := getattr(self, owner):
                tensors |= network.state_dict(prefix=f"{owner}.", keep_vars=True)
        if self.config.stochastic_actor:
            tensors["temperature.log"] = self.log_temperature
        for owner, optimizer in self.optimizers.items():
            tensors |= {f"adam.{owner}.{name}": each for name, each in optimizer.tensors().items()}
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
