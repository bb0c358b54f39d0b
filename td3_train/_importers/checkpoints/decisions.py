"""Completes an actor with what its checkpoint does not record, or asks for that."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any

from td3_serve._shared.errors import PolicyError, UsageError, listing
from td3_train._actor.layers import Layer, Linear
from td3_train._importers import conversions
from td3_train._importers.checkpoints import notation
from td3_train._importers.checkpoints.actor import StoredActor
from td3_train._importers.checkpoints.layers import (
    Branches,
    Function,
    UnknownLayer,
    filled,
    flat,
    of_kind,
)
from td3_train._importers.checkpoints.modules import without_last_gaps
from td3_train._importers.checkpoints.notation import LayerToken
from td3_train._importers.options import Options
from td3_train._importers.questions import AmbiguityError, ImportContext, Question
from td3_train._importers.scaling import actor_to_bounds, is_unit
from td3_train._spec.network import Network

# Others differ too little from one of these for episodes to tell.
_TRIED = ("relu", "tanh", "elu", "silu")
_TANH = LayerToken("tanh")


def _stretches(layers: Sequence[Layer]) -> list[list[Layer]]:
    """What lies before the first linear layer, between each two, and after the last."""
    stretches: list[list[Layer]] = [[]]
    for layer in flat(layers):
        if isinstance(layer, Linear):
            stretches.append([])
        else:
            stretches[-1].append(layer)
    return stretches


def _layer_doubts(actor: StoredActor) -> list[str]:
    if not of_kind(actor.layers, UnknownLayer):
        return list(actor.doubts)
    first, *between, last = _stretches(actor.layers)
    is_simple = not of_kind(first, UnknownLayer) and len(of_kind(last, UnknownLayer)) in (
        0,
        len(last),
    )
    is_simple &= all(len(of_kind(stretch, UnknownLayer | Function)) == 1 for stretch in between)
    doubts = ["it has other modules than one activation after each layer"] * (not is_simple)
    if any(gap.may_be_empty for gap in of_kind(actor.layers, UnknownLayer)):
        doubts.append("two linear layers have no module between them, and perhaps no activation")
    return [*doubts, *actor.doubts]


def _arrangements(actor: StoredActor, activations: Sequence[str]) -> Iterator[str]:
    """Values of --layers: in each stretch alike, the activation and perhaps a plain LayerNorm."""
    layers = without_last_gaps(actor.layers)[0]
    first, *between, last = _stretches(layers)
    counts = {len(of_kind(stretch, UnknownLayer)) for stretch in between}
    if (
        actor.doubts
        or of_kind(first + last, UnknownLayer)
        or len(counts) != 1
        or not 0 < (count := min(counts)) < 5
    ):
        return
    for activation in activations:
        for other in ("dropout", "plain_layer_norm"):
            words = [activation, other, *["dropout"] * count][:count]
            for order in dict.fromkeys(permutations(words)):
                gaps = list(zip(of_kind(layers, UnknownLayer), order * len(between), strict=True))
                text = notation.spelt(layers).replace("?", "{}")
                yield text.format(*(word for _, word in gaps))
                if any(gap.may_be_empty for gap, _ in gaps):
                    yield text.format(*("identity" if g.may_be_empty else w for g, w in gaps))


def _ask_for_layers(actor: StoredActor, doubts: Sequence[str], options: Options) -> Question:
    if any(isinstance(layer, Branches) for layer in actor.layers):
        raise PolicyError(f"{'; '.join(doubts)}. {conversions.TRACE}")
    template = notation.spelt(without_last_gaps(actor.layers)[0], actor.is_order_open)
    known = actor.activation or options.activation
    return Question(
        f"its layers, since {'; '.join(doubts)}. List them in the order of its forward:\n"
        f"      --layers {template}\n"
        "    For each ?, put what it has there: an activation such as relu; dropout; identity "
        "for nothing; or plain_layer_norm for a LayerNorm without weights",
        [{"layers": each} for each in _arrangements(actor, [known] if known else _TRIED)],
    )


def _hidden_layers(
    actor: StoredActor, options: Options
) -> tuple[list[Layer], list[LayerToken], int]:
    """Also what --layers puts after them, and how many modules the file has there unexplained."""
    if options.layers:
        is_recorded = of_kind(actor.layers, Function) and (
            actor.activation or not of_kind(actor.layers, UnknownLayer)
        )
        if is_recorded or any(isinstance(layer, Branches) for layer in actor.layers):
            raise UsageError("the file records its layers. Leave --layers out")
        words = notation.layer_words(options.layers)
        end = max((i + 1 for i, x in enumerate(words) if x.kind in notation.WEIGHTED), default=0)
        after = [word for word in words[end:] if word.kind not in notation.NOTHING]
        return notation.arranged(words[:end], actor.layers, actor.is_order_open), after, 0
    if doubts := _layer_doubts(actor):
        raise AmbiguityError(_ask_for_layers(actor, doubts, options))
    layers, last_gaps = without_last_gaps(actor.layers)
    given = options.activation and notation.activation_word(options.activation)
    if actor.activation and given and given != LayerToken(actor.activation):
        raise UsageError(
            f"the file records the activation {actor.activation}, but --activation says "
            f"{given.kind}"
        )
    if not of_kind(layers, UnknownLayer):
        recorded = {layer.name for layer in of_kind(layers, Function)}
        if given and recorded and given.kind not in recorded:
            raise UsageError(
                f"the file records its activations, and {given.kind} is not among them"
            )
        return layers, [], last_gaps
    known = actor.activation or actor.usual_activation
    if not (word := given or (known and LayerToken(known))):
        raise AmbiguityError(
            Question(
                "its hidden activation (--activation relu|tanh|elu|silu|...). If anything else "
                "lies between its layers, such as a norm without weights, use --layers",
                [{"activation": each} for each in _TRIED],
            )
        )
    return filled(layers, lambda _: notation.without_weights([word])), [], last_gaps


def _ask_for_output(actor: StoredActor, modules: int) -> Question:
    text, firsts, lasts = "what follows its last layer (--output tanh|linear)", [""], ["linear"]
    if modules:
        text = (
            f"the {'module' if modules == 1 else f'{modules} modules'} after its last layer, with "
            "commas (--output tanh, or identity, sigmoid, dropout, gaussian_mean, ...)"
        )
        lasts = ["identity", "sigmoid"]
    if actor.doubts_head:
        text += (
            f". Since {actor.doubts_head}, that layer may give means and deviations: then pass "
            "--output gaussian_mean or gaussian_mean,tanh, and for a Beta distribution beta_mean"
        )
        firsts = ["identity,", "gaussian_mean,"]
    answers: list[dict[str, Any]] = [
        {"output": first + last, **({"rescale": other} if is_other else {})}
        for first in firsts
        for last, other in (("tanh", False), *((each, True) for each in lasts))
        for is_other in (False, True)
        if not is_other or actor.rescales == "tanh"
    ]
    return Question(text, answers if modules < 2 else ())


def _agrees(short: list[LayerToken], full: list[LayerToken]) -> bool:
    """A flag may say only whether there is a tanh, and leave the rest to the file."""
    short = [word for word in short if word.kind not in notation.NOTHING]
    return short == full or short == [_TANH] * (full[-1:] == [_TANH])


def _output(
    actor: StoredActor, options: Options, listed: list[LayerToken], modules: int
) -> list[LayerToken]:
    """`listed` is what --layers ends in, and the file has that many `modules` after its layers."""
    recorded = notation.output_words(actor.output) if actor.output else None
    given = notation.output_words(options.output) if options.output else None
    if recorded is not None and len(recorded) >= modules:
        for flag, words in (("--output", given), ("--layers", listed or None)):
            if words is not None and not _agrees(words, recorded):
                raise UsageError(f"the file records the output {actor.output}, unlike {flag}")
        return recorded
    if listed and given is not None and not _agrees(given, listed):
        if given != [_TANH]:
            raise UsageError("--layers and --output differ in what follows the last layer")
        listed = [*listed, _TANH]
    words = listed or given
    if words is None or len(words) < modules:
        question = _ask_for_output(actor, modules)
        raise AmbiguityError(Question(question.text) if options.output else question)
    if actor.doubts_head and not options.layers and words in ([], [_TANH]):
        raise AmbiguityError(
            Question(
                f"whether its last layer gives deviations too, since {actor.doubts_head}. If so, "
                "start --output with gaussian_mean, and if not with identity: "
                f"--output {','.join(['gaussian_mean', *(word.kind for word in words)])}"
            )
        )
    return words


def _with_max_action(
    actor: StoredActor, given: ImportContext, words: list[LayerToken]
) -> list[LayerToken]:
    """Tianshou's examples pass the env's upper bound, and then rescale the result as well."""
    options = given.options
    if not actor.max_action:
        if options.max_action:
            raise UsageError("--max-action is for Tianshou's actors. To scale a tanh, use --bounds")
        return words
    bounds = given.bounds(of_kind(actor.layers, Linear)[-1].gives)
    if options.max_action is None and not (actor.max_action == "output" and is_unit(bounds)):
        choices = ["1", *([f"{bounds[1][0]:g}"] if bounds and bounds[1][0] > 0 else [])]
        unbounded = ["none"] * (actor.max_action == "mean")
        raise AmbiguityError(
            Question(
                "its actor's max_action (--max-action NUMBER): 1 by default, and the upper bound "
                "in "
                f"Tianshou's examples{'. For unbounded=True, pass none' * bool(unbounded)}",
                [{"max_action": each} for each in dict.fromkeys(choices + unbounded)],
            )
        )
    factor = options.tanh_factor() if options.max_action else 1
    if factor is None and actor.max_action == "output":
        raise UsageError("this actor always ends in a tanh, so --max-action is a number")
    squash = [_TANH, *[LayerToken("scale", factor)] * (factor != 1)] if factor else []
    return squash if actor.max_action == "output" else squash + words


def _all_open(actor: StoredActor, given: ImportContext, first: Question) -> Iterator[Question]:
    """The questions that follow from each one's first answer, so that one message has them all."""
    yield first
    guess = first.answers[0] if first.answers else None
    if guess is None and "--layers " in first.text:
        guess = {"layers": notation.spelt(actor.layers, True).replace("?", "identity")}
    try:
        if guess:
            from_actor(actor, replace(given, options=replace(given.options, **guess)))
    except AmbiguityError as more:
        yield from more.questions
    except (UsageError, PolicyError):
        pass


def from_actor(actor: StoredActor, given: ImportContext) -> Network:
    """Raises AmbiguityError."""
    options = given.options
    try:
        layers, listed, modules = _hidden_layers(actor, options)
        words = _with_max_action(actor, given, _output(actor, options, listed, modules))
        layers += notation.without_weights(words)
        used = {layer.name for layer in of_kind(layers, Function)}
        if (unused := set(actor.named_activations) - used) and not options.layers:
            doubt = f"it also has a module named after {listing(sorted(unused))}"
            raise AmbiguityError(Question(_ask_for_layers(actor, [doubt], options).text))
        last = layers[-1]
        is_squashed = isinstance(last, Function) and last.name in ("tanh", "beta_mean")
        hidden = [x.name for x in of_kind(layers[: len(layers) - len(words)], Function)]
        source = {
            "activation": ",".join(dict.fromkeys(hidden)) or "none",
            "layers": notation.spelt(layers),
        }
        source["output"] = "tanh" if _TANH in words else "linear"
        try:
            network = actor.network(layers, source)
        except PolicyError as error:
            advice = "If they are the actor's in another order, give that with --layers"
            raise PolicyError(f"{error}. {advice}. Otherwise: {conversions.TRACE}") from None
        return actor_to_bounds(actor, network, given, is_squashed)
    except AmbiguityError as open_:
        raise AmbiguityError(*_all_open(actor, given, open_.questions[0])) from None
