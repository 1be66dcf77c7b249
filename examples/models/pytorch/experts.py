"""The mixture of experts, on `_grouped_mm`."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .attention import Kernel
from .layers import DTYPE, Dense, RmsNorm, compiled, cross_entropy, parameter, swiglu
from .llama import Attention


@torch.library.custom_op("example_models::weights_gradient", mutates_args=())
def _weights_gradient(rows: Tensor, cotangent: Tensor, ends: Tensor) -> Tensor:
    """Only in this layout may a group be empty, or have a size that is no multiple of 8.

    In any other the kernel aborts the process, so the op hides its operands from the compiler.
    """
    return torch._grouped_mm(rows.contiguous().mT, cotangent.contiguous(), ends)


@_weights_gradient.register_fake
def _(rows: Tensor, cotangent: Tensor, ends: Tensor) -> Tensor:
    return rows.new_empty(len(ends), rows.shape[1], cotangent.shape[1])


class _ByExpert(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weights: Tensor, ends: Tensor) -> Tensor:
        context.save_for_backward(rows, weights, ends)
        return torch._grouped_mm(rows, weights, ends)

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> Any:
        rows, weights, ends = context.saved_tensors
        of_rows = torch._grouped_mm(cotangent, weights.mT, ends)
        return of_rows, _weights_gradient(rows, cotangent, ends), None


class _Permuted(torch.autograd.Function):
    """Its gradient is a gather too, where that of indexing would add atomically."""

    @staticmethod
    def forward(context: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        context.save_for_backward(inverse)
        return rows[order]

    @staticmethod
    def backward(context: Any, cotangent: Tensor) -> Any:
        (inverse,) = context.saved_tensors
        return cotangent[inverse], None, None


class Experts(nn.Module):
    def __init__(self, chosen: int, weights: Any) -> None:
        super().__init__()
        self.chosen, self.router = chosen, Dense(weights["Dense_0"])
        self.gate_and_up = parameter(torch.cat([weights["gate"], weights["up"]], -1))
        self.down = parameter(weights["down"])

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, 1)
        scores, experts = self.router(tokens.float()).topk(self.chosen)
        # Narrow keys take fewer passes to sort.
        in_order, order = experts.flatten().short().sort()
        inverse = torch.empty_like(order).scatter(
            0, order, torch.arange(len(order), device=x.device)
        )
        every_expert = torch.arange(len(self.down), device=x.device)[:, None]
        ends = (in_order <= every_expert).sum(1, dtype=torch.int32)

        rows = _Permuted.apply(tokens.repeat_interleave(self.chosen, 0), order, inverse)
        hidden = swiglu(_ByExpert.apply(rows, self.gate_and_up.to(DTYPE), ends))
        outputs = _ByExpert.apply(hidden, self.down.to(DTYPE), ends)
        by_token = _Permuted.apply(outputs, inverse, order).unflatten(0, scores.shape)
        return (by_token * scores.softmax(-1).to(DTYPE)[..., None]).sum(1).reshape(x.shape)


class Layer(nn.Module):
    def __init__(self, model: Any, weights: Any, number: int, attend: Kernel) -> None:
        super().__init__()
        self.attention, self.attend = Attention(model.heads, weights[f"Attention_{number}"]), attend
        self.experts = Experts(model.chosen, weights[f"Experts_{number}"])
        self.norm_1, self.norm_2 = (RmsNorm(weights[f"RMSNorm_{2 * number + x}"]) for x in (0, 1))

    @compiled
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm_1(x), self.attend)
        return x + self.experts(self.norm_2(x))


class MixtureOfExperts(nn.Module):
    def __init__(self, model: Any, variables: Any, attend: Kernel) -> None:
        super().__init__()
        weights = variables["params"]
        self.words = parameter(weights["Embed_0"]["embedding"])
        self.layers = nn.Sequential(
            *(Layer(model, weights, x, attend) for x in range(model.layers))
        )
        self.norm = RmsNorm(weights[f"RMSNorm_{2 * model.layers}"])
        self.head = Dense(weights["Dense_0"])

    def forward(self, tokens: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self.layers(self.embed(tokens)), targets)

    @compiled
    def embed(self, tokens: Tensor) -> Tensor:
        return functional.embedding(tokens, self.words).to(DTYPE)

    @compiled
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        return cross_entropy(self.head(self.norm(x)), targets)
