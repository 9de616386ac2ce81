"""The Reduced Jeffries-Matusita loss, ``1 - sqrt(p_target)``, as a fused drop-in for PyTorch."""

import pkgutil as _pkgutil

# In a clone's root this source tree shadows the installed package, which holds the built kernels.
__path__ = _pkgutil.extend_path(__path__, __name__)

from . import theory
from ._backends import available_backends
from ._binary import BinaryRJMLoss, binary_rjm_loss_with_logits
from ._coherence import CoherencePenalty, coherence_penalty
from ._custom import CustomLoss, custom_loss
from ._functional import rjm_loss, rjm_loss_and_grad
from ._linear.functional import linear_rjm_loss
from ._modules import LinearRJMLoss, RJMLoss
from ._stats import RJMStats

__version__ = "0.1.0"

__all__ = [
    "BinaryRJMLoss",
    "CoherencePenalty",
    "CustomLoss",
    "LinearRJMLoss",
    "RJMLoss",
    "RJMStats",
    "available_backends",
    "binary_rjm_loss_with_logits",
    "coherence_penalty",
    "custom_loss",
    "linear_rjm_loss",
    "rjm_loss",
    "rjm_loss_and_grad",
    "theory",
]
