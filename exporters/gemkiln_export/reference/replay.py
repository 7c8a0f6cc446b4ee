"""Feeds a run's canvases to transformers, which conditions each step on its own previous one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from transformers import DynamicCache, Gemma4ImageProcessorPil

from gemkiln.diagnostics.recording import Recording
from gemkiln_export.reference.routing import RouteFollower


@dataclass(frozen=True)
class Outputs:
    """One entry for each position of each step."""

    entropy: NDArray[np.float64]
    draft: NDArray[np.int64]
    hidden: NDArray[np.float32]
    routes: NDArray[np.int32]  # [layer, position, choice], as the routers themselves chose
    first_step: NDArray[np.bool_]
    ties_followed: int = 0


def recorded_outputs(run: Recording) -> Outputs:
    return Outputs(
        np.concatenate([step.entropy for step in run.steps]),
        np.concatenate([step.draft for step in run.steps]),
        np.concatenate([states.hidden for states in run.passes]),
        np.concatenate([states.routes for states in run.passes], axis=1),
        _first_steps(run),
    )


def replay(
    model: Any,
    run: Recording,
    on_step: Callable[[int, int], None] = lambda *_: None,
    *,
    follow_routes: bool = False,
) -> Outputs:
    """Routers follow the run at ties, and with `follow_routes` everywhere."""
    follower = RouteFollower(everywhere=follow_routes)
    if run.left_to_right:
        return _replay_left_to_right(model, run, follower)
    encoder = model.model.encoder
    own_routes: list[NDArray[np.int32]] = []
    entropy: list[float] = []
    draft: list[int] = []
    hidden: list[NDArray[np.float32]] = []
    keep_states = model.lm_head.register_forward_pre_hook(
        lambda _head, inputs: hidden.append(inputs[0][0].float().numpy())
    )
    inputs, encoded, cache = (
        prompt_inputs(model.config, run.prompt_ids, run.images, run.image_tokens),
        0,
        None,
    )
    with torch.no_grad(), keep_states:
        for index, (step, states) in enumerate(zip(run.steps, run.passes, strict=True)):
            on_step(index, len(run.steps))
            if step.step == 1:
                start, encoded = encoded, encoded + inputs["input_ids"].shape[1]
                routes = run.encoded_routes[:, start:encoded]
                with follower.following(encoder.language_model.layers, routes):
                    cache, logits = encoder(**inputs, cache=cache).cache, None
            with follower.following(model.model.decoder.layers, np.asarray(states.routes)) as own:
                own_routes.append(own)
                logits = model(
                    decoder_input_ids=torch.tensor([step.canvas]),
                    cache=cache,
                    self_conditioning_logits=logits,
                ).logits.div_(step.temperature)
            entropy += _entropies(logits[0])
            draft += logits[0].argmax(1).tolist()
            inputs = {"input_ids": torch.tensor([step.draft])}
    on_step(len(run.steps), len(run.steps))
    return Outputs(
        np.array(entropy),
        np.array(draft),
        np.concatenate(hidden),
        np.concatenate(own_routes, axis=1),
        _first_steps(run),
        follower.ties,
    )


def _replay_left_to_right(model: Any, run: Recording, follower: RouteFollower) -> Outputs:
    [step], [states] = run.steps, run.passes
    encoder, text = getattr(model.model, "encoder", model.model), model.config.get_text_config()
    language_model = getattr(encoder, "language_model", encoder)
    layers = language_model.layers
    inputs = prompt_inputs(model.config, run.prompt_ids[:-1], run.images, run.image_tokens)
    with torch.no_grad():
        with follower.following(layers, run.encoded_routes):
            cache = encoder(**inputs, cache=DynamicCache(config=text)).cache
        with follower.following(layers, np.asarray(states.routes)) as own:
            hidden = language_model(torch.tensor([step.canvas]), cache=cache)[0][0]
        logits = model.lm_head(hidden)
    if cap := getattr(text, "final_logit_softcapping", None):
        logits = cap * torch.tanh(logits / cap)
    entropy, draft = np.array(_entropies(logits)), logits.argmax(1).numpy()
    return Outputs(entropy, draft, hidden.float().numpy(), own, _first_steps(run), follower.ties)


def _entropies(logits: torch.Tensor) -> list[float]:
    return [float(torch.special.entr(row.double().softmax(0)).sum()) for row in logits]


def _first_steps(run: Recording) -> NDArray[np.bool_]:
    return np.array([step.step == 1 for step in run.steps for _ in step.canvas])


def prompt_inputs(
    config: Any, prompt_ids: Sequence[int], images: Sequence[Image.Image], image_tokens: int
) -> dict[str, Any]:
    ids = torch.tensor([prompt_ids])
    if not images:
        return {"input_ids": ids}
    processor = Gemma4ImageProcessorPil(
        patch_size=config.vision_config.patch_size,
        pooling_kernel_size=config.vision_config.pooling_kernel_size,
        max_soft_tokens=image_tokens,
    )
    pictures = processor(list(images), return_tensors="pt")
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == config.image_token_id).long(),
        "pixel_values": pictures["pixel_values"],
        "image_position_ids": pictures["image_position_ids"],
    }
