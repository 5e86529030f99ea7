"""The generator's recurrent cell: a relational memory (eq. 2), or the baseline's LSTM."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.nn.decoding import DecoderState
from tavae_dist.nn.fusion import fusible, is_fusing
from tavae_dist.nn.repeated_linear import RepeatedLinear


@dataclass(frozen=True)
class BoundCell:
    """A core that is bound to one batch: the initial state, and the functions that advance it."""

    initial_state: DecoderState
    # Maps embeddings (token_count, embedding_size) to inputs of `step`. It does not depend on the
    # state, so teacher forcing applies it to all positions at once.
    project_inputs: Callable[[Tensor], Tensor]
    # Maps one position's projected inputs and the state to the output (batch_size, output_size)
    # and the next state.
    step: Callable[[Tensor, DecoderState], tuple[Tensor, DecoderState]]


class RelationalMemory(nn.Module):
    """A memory (slot_count, slot_size) whose slots attend to each other and to the input.

    Each position updates the memory twice: with the previous token, and then with gamma, the
    embedded condition.
    """

    def __init__(
        self, embedding_size: int, slot_count: int, head_count: int, head_size: int
    ) -> None:
        super().__init__()
        slot_size = head_count * head_size
        self.slot_count = slot_count
        self.slot_size = slot_size
        self.head_count = head_count
        self.output_size = slot_count * slot_size
        self.project = nn.Linear(embedding_size, slot_size)  # from an embedding to a slot
        self.qkv = nn.Linear(slot_size, 3 * slot_size, bias=False)
        # A bias on the keys does not change the attention weights, so its gradient consists of
        # rounding errors, which Adam would amplify.
        self.qkv_norm = nn.LayerNorm(3 * slot_size, bias=False)
        self.mlp_in = nn.Linear(slot_size, slot_size)
        self.mlp_out = nn.Linear(slot_size, slot_size)
        self.attended_norm = nn.LayerNorm(slot_size)  # after the attention
        self.mixed_norm = nn.LayerNorm(slot_size)  # after the MLP
        # Each of these layers outputs logits for both the input gate and the forget gate: the first
        # from the input, and the second from the memory. The two outputs are summed.
        self.input_gates = nn.Linear(slot_size, 2 * slot_size, bias=False)
        self.memory_gates = nn.Linear(slot_size, 2 * slot_size, bias=False)

    def bind_to_batch(self, batch_size: int, gamma: Tensor | None) -> BoundCell:
        """Bind the core to `gamma` (batch_size, embedding_size), which is None if unconditional."""
        slot_size = self.slot_size
        qkv = RepeatedLinear(self.qkv)
        mlp_in = RepeatedLinear(self.mlp_in)
        mlp_out = RepeatedLinear(self.mlp_out)
        memory_gates = RepeatedLinear(self.memory_gates)

        # embedding_size is much smaller than slot_size, so it is cheaper to merge `project` with
        # the two layers that follow it. The merged layer outputs [query, key, value, input gate,
        # forget gate], each of slot_size.
        stacked_weight = torch.cat([self.qkv.weight, self.input_gates.weight])
        input_weight = stacked_weight @ self.project.weight
        input_bias = stacked_weight @ self.project.bias
        is_forget_gate = torch.arange(5 * slot_size, device=input_bias.device) >= 4 * slot_size
        input_bias = input_bias + is_forget_gate  # a forget bias of 1

        def project_inputs(embedded: Tensor) -> Tensor:
            """Return [key, value, gate logits]. The input is not updated, so it needs no query."""
            projected = F.linear(embedded, input_weight, input_bias)
            input_qkv, input_gate_logits = projected.split([3 * slot_size, 2 * slot_size], 1)
            return torch.cat([self.qkv_norm(input_qkv)[:, slot_size:], input_gate_logits], 1)

        def update_memory(projected_input: Tensor, memory: Tensor) -> Tensor:
            slots = memory.flatten(0, 1)  # (batch_size * slot_count, slot_size)
            input_kv, input_gate_logits = projected_input.chunk(2, 1)
            attended = self._apply_attention(slots, qkv(slots), input_kv)
            mlp_output = mlp_out(mlp_in(attended).relu_())
            slot_gate_logits = memory_gates(slots.tanh())
            return self._apply_gates(
                slots, attended, mlp_output, slot_gate_logits, input_gate_logits
            )

        def run_step(token_input: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            memory = update_memory(token_input, state[0])
            if gamma is None:
                return memory.flatten(1), (memory,)
            condition_input = state[1]
            memory = update_memory(condition_input, memory)
            return memory.flatten(1), (memory, condition_input)

        memory = torch.eye(
            self.slot_count, slot_size, dtype=input_bias.dtype, device=input_bias.device
        )
        memory = memory.expand(batch_size, -1, -1)
        if is_fusing():
            # Match the strides and `requires_grad` of later positions, to avoid a recompilation.
            memory = memory.contiguous().requires_grad_(input_bias.requires_grad)
        initial_state = (memory,) if gamma is None else (memory, project_inputs(gamma))
        return BoundCell(initial_state, project_inputs, run_step)

    @fusible
    def _apply_attention(self, slots: Tensor, slot_qkv: Tensor, input_kv: Tensor) -> Tensor:
        """Return `slots` after attention to the slots and the input, a residual and a layer norm.

        `slots` and the result are (batch_size * slot_count, slot_size). `slot_qkv` is
        (batch_size * slot_count, 3 * slot_size), and `input_kv` is (batch_size, 2 * slot_size).
        """
        slot_size = self.slot_size
        slot_qkv = self.qkv_norm(slot_qkv).view(-1, self.slot_count, 3 * slot_size)
        q, slot_kv = slot_qkv.split([slot_size, 2 * slot_size], 2)
        k, v = torch.cat([slot_kv, input_kv[:, None]], 1).chunk(2, 2)
        q, k, v = (x.unflatten(2, (self.head_count, -1)).transpose(1, 2) for x in (q, k, v))
        attended = _compute_attention(q, k, v, scale=(3 * slot_size // self.head_count) ** -0.5)
        return self.attended_norm(slots + attended.transpose(1, 2).reshape(-1, slot_size))

    @fusible
    def _apply_gates(
        self,
        slots: Tensor,
        attended: Tensor,
        mlp_output: Tensor,
        slot_gate_logits: Tensor,
        input_gate_logits: Tensor,
    ) -> Tensor:
        """Return the next memory, (batch_size, slot_count, slot_size).

        `input_gate_logits` has batch_size rows, and the other arguments batch_size * slot_count.
        """
        shape = (-1, self.slot_count, self.slot_size)
        candidate = self.mixed_norm(mlp_output + attended).tanh_()
        gate_logits = slot_gate_logits.view(-1, self.slot_count, 2 * self.slot_size)
        gate_logits = gate_logits + input_gate_logits[:, None]
        input_gate, forget_gate = gate_logits.sigmoid_().chunk(2, 2)
        return torch.addcmul(forget_gate * slots.view(shape), input_gate, candidate.view(shape))


def _compute_attention(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Compute scaled dot-product attention on (batch_size, head_count, length, head_size) tensors.

    On a GPU it uses elementwise operators, because the attention kernels are tiled for much longer
    sequences and cannot be fused with the adjacent operators.
    """
    if q.is_cpu and not torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(q, k, v, scale=scale)
    weights = ((q[:, :, :, None] * k[:, :, None]).sum(4) * scale).softmax(3)
    return (weights[..., None] * v[:, :, None]).sum(3)


class LstmCore(nn.Module):
    """The paper's baseline: an LSTM in which the condition determines only the initial state."""

    def __init__(self, embedding_size: int, hidden_size: int, is_conditional: bool) -> None:
        super().__init__()
        self.output_size = hidden_size
        self.cell = nn.LSTMCell(embedding_size, hidden_size)
        self.to_state = nn.Linear(embedding_size, 2 * hidden_size) if is_conditional else None

    def bind_to_batch(self, batch_size: int, gamma: Tensor | None) -> BoundCell:
        """Bind the core to `gamma` (batch_size, embedding_size), which is None if unconditional."""

        def run_step(embedded: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            hidden, cell = self.cell(embedded, state)
            return hidden, (hidden, cell)

        if self.to_state is None:
            hidden_and_cell = self.cell.weight_hh.new_zeros(batch_size, 2 * self.output_size)
        else:
            hidden_and_cell = self.to_state(gamma)
        return BoundCell(hidden_and_cell.chunk(2, 1), lambda x: x, run_step)
