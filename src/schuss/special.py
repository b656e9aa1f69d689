"""Special functions, under the names of `torch.special`."""

from typing import TYPE_CHECKING

from schuss import namespaces
from schuss.core import activations, arithmetic
from schuss.core.ops import elementwise, special, spellings

__getattr__ = namespaces.fallback(__name__)

erf, erfc, erfcx, erfinv = arithmetic.erf, special.erfc, special.erfcx, special.erfinv
ndtr, ndtri, log_ndtr = special.ndtr, special.ndtri, special.log_ndtr
gammaln, multigammaln, polygamma = special.lgamma, special.mvlgamma, special.polygamma
digamma = psi = special.digamma
entr, xlogy, xlog1py = special.entr, elementwise.xlogy, special.xlog1py
expit, logit, sinc = activations.sigmoid, elementwise.logit, elementwise.sinc
exp2, expm1, log1p, round = elementwise.exp2, arithmetic.expm1, arithmetic.log1p, arithmetic.round
softmax, log_softmax, logsumexp = activations.softmax, activations.log_softmax, activations.logsumexp

if not TYPE_CHECKING:
    __all__ = spellings.publish(globals())
