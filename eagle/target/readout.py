"""From a final state to the target's logits, which is how a store can do without logits."""

from dataclasses import dataclass
from typing import Any

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from eagle.errors import EagleError
from eagle.target.forward import Target
from eagle.target.traits import FINAL


@dataclass(frozen=True)
class Readout:
    weight: Tensor  # [vocab, width]
    scale: float = 1.0
    softcap: float | None = None

    @classmethod
    def of(cls, config: Any, weight: Tensor) -> "Readout":
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(weight, scale, getattr(config, "final_logit_softcapping", None))

    def __call__(self, final: Tensor) -> Tensor:
        logits = (final.to(self.weight.dtype) @ self.weight.T).float()
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.softcap is None else torch.tanh(logits / self.softcap) * self.softcap


def dense(layer: Any) -> Tensor:
    """A layer's weight as an ordinary tensor, even if it is quantised or offloaded."""
    with align_module_device(layer):
        weight = layer.weight.detach()
    return weight if type(weight) is Tensor else weight.dequantize()


@torch.inference_mode()
def require_known_logits(target: Target) -> None:
    """A head that learnt from the wrong teacher would only be slow, with no error."""
    logits, features = target.prefill([[1, 2, 3]], target.new_cache(1), (FINAL,))
    weight = dense(target.model.get_output_embeddings())
    rebuilt = Readout.of(target.config, weight)(features[0][-1:].to(weight.device)).to(logits.device)
    if not (rebuilt - logits).norm() <= 0.05 * logits.float().norm():
        raise EagleError(
            f"{type(target.model).__name__} computes its logits in a way that training does not know (such as a bias "
            "on the LM head), so a head would learn the wrong distribution. Use drafter=ngram or drafter=model with it."
        )
